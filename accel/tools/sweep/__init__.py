"""`accel sweep`: a run for each point of a grid, and a table of their scores.

A sweep keeps no state of its own. Each run's folder says which config it has and whether it has finished, so it doesn't
matter whether the command, a job array or `accel train --recover` trained it.
"""

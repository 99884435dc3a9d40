"""What mixes the rows of a step, and so must reach across microbatches and ranks: step losses and batch statistics.

A backend needs to know nothing of either. It calls the model on each microbatch, and hooks on the model do the rest.
"""

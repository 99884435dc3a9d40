"""Computations that couple a step's rows across microbatches and ranks: step losses and batch-norm statistics.

A backend needs to know nothing of either. It calls the model on each microbatch, and hooks on the model do the rest.
"""

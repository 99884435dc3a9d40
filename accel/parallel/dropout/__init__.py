"""Portable dropout: masks depend on the seed, the example and the site in the model, never on the parallel layout."""

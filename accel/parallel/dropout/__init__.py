"""Dropout whose masks depend on the seed, the example and the place in the model, and never on the layout."""

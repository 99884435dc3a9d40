"""The base class of models, and the built-in ones."""

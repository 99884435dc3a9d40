"""Hooks into training, and the built-in ones."""

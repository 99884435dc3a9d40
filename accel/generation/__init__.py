"""The one `generate`: token ids in, ids and log-probabilities out, on any layout."""

from accel.generation.collective import generate

__all__ = ["generate"]

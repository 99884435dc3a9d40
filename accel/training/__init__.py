"""The trainer and what it is made of. It knows backends only by their base classes."""

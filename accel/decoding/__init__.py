"""Choosing tokens one after another, in code that knows no ranks. `accel.generation` runs it on any layout."""

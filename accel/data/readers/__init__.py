"""The built-in readers, which turn records into a model's examples."""

"""The backends that a config names: their base class, the four that state a layout, `auto`, and FairScale."""

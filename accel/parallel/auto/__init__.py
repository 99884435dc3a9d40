"""`auto`, which chooses among the other backends. It finds them in the registry, and imports none.

`rows` samples the job's data and `survey` counts its model. `search` prices every layout that a backend offers, and
gives a `ranking`. `accelerator` is the registered name.
"""

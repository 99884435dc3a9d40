"""`make gpu`: the demo, the conformance suite and a benchmark on a GPU, in one table."""

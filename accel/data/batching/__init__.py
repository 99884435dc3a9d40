"""Load balancing: assigning a step's examples to ranks and microbatches."""

"""Carrying a layout out on a model. `parallelize` does that, and `wrapped_model` is what the trainer then holds.

The axes are `data_parallel/`, `tensor/`, `context` and `pipeline/`, and `rank_mesh` arranges the ranks along them. All
backends share `blocks` (activation checkpointing and compilation), `state/` (shards, gradients and optimizer state),
`dropout/` (layout-independent masks), `head` (chunked cross-entropy) and `spans/` (attention over packed sequences).
"""

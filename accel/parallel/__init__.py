"""Backends, and the interface between them and the trainer.

The interface is in the modules here: `accelerator` wraps a model, `wrapped_model` and `sharded_model` are what it
returns, and `options` and `microbatches` are what the trainer hands them. `rank_mesh` says how the ranks are arranged,
and makes their `groups`. `blocks` finds a model's repeated parts, to recompute, compile or shard them, and
`module_calls` runs a caller's code in the place of its forward pass.

`seam/` has the members that a backend may override, `habits/` and `state/` what all backends share, and each other
package is a family of backends.
"""

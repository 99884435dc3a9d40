"""The `mesh` backend: FSDP2, tensor parallelism and context parallelism together."""

"""The `torch` backend: DistributedDataParallel, its gradient splits, and reducing through shared memory."""

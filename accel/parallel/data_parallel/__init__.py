"""Data parallelism: replicas by DDP, and shards by FSDP."""

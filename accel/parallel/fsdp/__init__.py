"""The two backends that shard a model block by block, torch's and FairScale's, and what they share."""

"""Attention on packed sequences, the chunked head and dropout's masks. They know nothing of ranks."""

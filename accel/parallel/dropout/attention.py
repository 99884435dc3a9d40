"""Dropout of attention weights."""

import torch


def attention_seeds(query: torch.Tensor) -> torch.Tensor:
    """A seed for each head of each query, for `span_mask`: int32 (rows, heads, length).

    `query` is (rows, heads, length, head_size). Call this once for each attention that has dropout, outside any custom
    op. Where dropout is not portable, the seeds come from torch's generator.
    """
    return torch.randint(-(2**31), 2**31, query.shape[:-1], dtype=torch.int32, device=query.device)

"""Keeping transformers from reading the device, where accel knows the answer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from accel.common import devices


@contextmanager
def one_text_a_row(device: torch.device) -> Iterator[None]:
    """For a decoder that is given neither a mask nor positions.

    It numbers the tokens itself, and then reads those numbers back to see whether a row joins several texts. The host
    would wait for the device in every microbatch, and no argument turns that off.
    """
    from transformers import masking_utils

    search = getattr(masking_utils, "find_packed_sequence_indices", None)
    if search is None or devices.is_host(device) or torch.compiler.is_compiling():
        yield
        return
    masking_utils.find_packed_sequence_indices = lambda position_ids: None
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = search

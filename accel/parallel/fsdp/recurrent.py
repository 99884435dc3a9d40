"""Recurrent layers whose weights a sharding backend gathers and frees.

On a GPU, `flatten_parameters` moves an LSTM's or GRU's weights into one buffer for cuDNN, and the layer calls it
whenever its weights are other tensors than before. FSDP would go on gathering into the memory that they have left.
"""

import warnings

from torch import nn


def keep_weights_in_place(model: nn.Module) -> None:
    """cuDNN then makes its own copy of the weights in each call, which costs little beside gathering them."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _leave_in_place
            warnings.filterwarnings("ignore", message="RNN module weights are not part of single contiguous chunk")


def _leave_in_place() -> None:
    pass

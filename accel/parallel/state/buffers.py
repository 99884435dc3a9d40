"""Putting a module's buffers back as they were."""

from torch import nn


class BufferValues:
    """A copy of the buffers of a module, and of those within it, as they are now."""

    def __init__(self, module: nn.Module) -> None:
        self._entries = [
            (owner, name, buffer, buffer.detach().clone())
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None
        ]

    def restore(self) -> None:
        """One whose shape has changed is a cache that grew, and is left: its module may have noted the new size."""
        for owner, name, buffer, values in self._entries:
            current = owner._buffers.get(name)
            if current is not None and current.shape == buffer.shape == values.shape:
                buffer.data.copy_(values)
                owner._buffers[name] = buffer

"""A small sharded backend, on accel's public names alone.

Each rank keeps one flat chunk of every parameter. A forward pass gathers whole parameters, and autograd carries their
gradients back through the gather, which scatters them.
"""

import torch
import torch.distributed as dist
from torch import nn

from accel import DdpAccelerator, ModelOutline, Shard, ShardedWrappedModel, even_share


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, chunk):
        chunks = [torch.empty_like(chunk) for _ in range(dist.get_world_size())]
        dist.all_gather(chunks, chunk.detach())
        return torch.cat(chunks)

    @staticmethod
    def backward(context, gradient):
        chunks = list(gradient.contiguous().chunk(dist.get_world_size()))
        dist.reduce_scatter(mine := torch.empty_like(chunks[0]), chunks)
        return mine / dist.get_world_size()  # backends average


class Chunked(nn.Module):
    """The optimizer sees only `chunks`."""

    def __init__(self, model, outline):
        super().__init__()
        rank = dist.get_rank()
        size = dist.get_world_size()
        self.model = model
        self.chunks = nn.ParameterList()
        self.shards = []
        self.places = []
        for name, parameter in model.named_parameters():  # a tied weight comes once
            share = even_share(parameter.numel(), rank, size)
            chunk = parameter.new_zeros(-(-parameter.numel() // size))
            chunk[: share.numel] = parameter.detach().flatten()[share.start : share.stop]
            self.chunks.append(nn.Parameter(chunk, parameter.requires_grad))
            self.shards.append(Shard(name, self.chunks[-1], share))
            uses = [use.rpartition(".") for use, other in outline.parameters.items() if other is parameter]
            self.places.append((parameter.shape, [(model.get_submodule(path), key) for path, _, key in uses]))
        for _, uses in self.places:
            for module, key in uses:
                getattr(module, key).data = torch.empty(0)
                delattr(module, key)

    def forward(self, **batch):
        for chunk, (shape, uses) in zip(self.chunks, self.places, strict=True):
            whole = Gather.apply(chunk)[: shape.numel()].view(shape)
            for module, key in uses:
                setattr(module, key, whole)
        return self.model(**batch)


class SimpleShardedModel(ShardedWrappedModel):
    def parameter_shards(self):
        return self.model.shards

    def allreduce_grads(self):
        """Nothing is ever left to do: every backward pass reduces."""


@DdpAccelerator.register("simple_sharding")
class SimpleSharding(DdpAccelerator):
    """Shards parameters, gradients and optimizer state, and gathers the whole model for each pass."""

    def wrap_model(self, model):
        for tensor in model.to(self.device).state_dict().values():
            dist.broadcast(tensor, src=0)
        outline = ModelOutline(model)  # before the parameters are taken apart
        return model, SimpleShardedModel(Chunked(model, outline), outline)

"""A small sharded backend, on accel's public names alone.

Each rank keeps one flat chunk of every parameter. A forward pass gathers whole parameters, and autograd carries their
gradients back through the gather, which scatters them.
"""

import math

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
        mine = torch.empty_like(chunks[0])
        dist.reduce_scatter(mine, chunks)
        return mine / dist.get_world_size()  # backends average


class Chunked(nn.Module):
    """The optimizer sees only `chunks`."""

    def __init__(self, model, outline):
        super().__init__()
        self.model = model
        self.chunks = nn.ParameterList()
        self.shards = []
        self.places = []  # for each chunk: the whole shape, and the modules and attributes that had the parameter

        for name, parameter in model.named_parameters():  # a tied weight comes once
            share = even_share(parameter.numel(), dist.get_rank(), dist.get_world_size())
            # Padded, since a gather takes equal parts.
            chunk = parameter.new_zeros(math.ceil(parameter.numel() / dist.get_world_size()))
            chunk[: share.numel] = parameter.detach().flatten()[share.start : share.stop]
            self.chunks.append(nn.Parameter(chunk, parameter.requires_grad))
            self.shards.append(Shard(name, self.chunks[-1], share))

            paths = [path.rpartition(".") for path, other in outline.parameters.items() if other is parameter]
            uses = [(model.get_submodule(parent), key) for parent, _, key in paths]
            self.places.append((parameter.shape, uses))

        for _, uses in self.places:
            for module, key in uses:
                getattr(module, key).data = torch.empty(0)  # the outline still refers to it, so free its memory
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

    def call_module(self, function):
        """Every pass gathers the whole model anyway."""
        with self.whole_model() as model:
            return function(model)


@DdpAccelerator.register("simple_sharding")
class SimpleSharding(DdpAccelerator):
    """Shards parameters, gradients and optimizer state, and gathers the whole model for each pass."""

    def wrap_model(self, model):
        for tensor in model.to(self.device).state_dict().values():
            dist.broadcast(tensor, src=0)
        outline = ModelOutline(model)  # before the parameters are taken apart
        return model, SimpleShardedModel(Chunked(model, outline), outline)

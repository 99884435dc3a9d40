"""The loops that a researcher would write: the same model, rows, global batch, AdamW and clipping as accel's."""

from contextlib import nullcontext
from types import MappingProxyType, SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import MAX_NORM, RATE, pad, runs_of


class Loop:
    def __init__(self, work, model, optimizer=None, bucketed=False):
        self.work = work
        self.model = model
        self.steps = work.steps(bucketed)
        self.optimizer = optimizer or torch.optim.AdamW(model.parameters(), RATE)

    def step(self):
        rows = next(self.steps)
        batches = [pad(run) for run in runs_of(self.share(rows), self.work.batch_size)]
        for batch in batches:
            with self.accumulating(batch is not batches[-1]):
                loss = self.model(**batch)["loss"]
                self.backward(loss / len(batches))
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()  # as for a log
        return sum(len(row["tokens"]) for row in rows)

    def share(self, rows):
        return rows[dist.get_rank() :: dist.get_world_size()]  # as DistributedSampler does

    def accumulating(self, delay):
        return nullcontext()

    def backward(self, loss):
        loss.backward()

    def clip(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)


class StockDdp(Loop):
    def __init__(self, work, tuned=False, bucketed=False, **options):
        model = DistributedDataParallel(work.build_model(), gradient_as_bucket_view=tuned, **options)
        optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=tuned or None)
        super().__init__(work, model, optimizer, bucketed)

    def accumulating(self, delay):
        return self.model.no_sync() if delay else nullcontext()


class Accelerate(Loop):
    def __init__(self, work):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True)
        model = work.build_model()
        model, optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters(), RATE))
        super().__init__(work, model, optimizer)
        assert isinstance(self.model, DistributedDataParallel)

    def accumulating(self, delay):
        return self.accelerator.no_sync(self.model) if delay else nullcontext()

    def backward(self, loss):
        self.accelerator.backward(loss)

    def clip(self):
        self.accelerator.clip_grad_norm_(self.model.parameters(), MAX_NORM)


class Fabric(Loop):
    def __init__(self, work):
        import lightning_fabric

        self.fabric = lightning_fabric.Fabric(accelerator="cpu", strategy="ddp", devices=dist.get_world_size())
        self.fabric.launch()
        model = work.build_model()
        model, optimizer = self.fabric.setup(model, torch.optim.AdamW(model.parameters(), RATE))
        super().__init__(work, model, optimizer)

    def accumulating(self, delay):
        return self.fabric.no_backward_sync(self.model, enabled=delay)

    def backward(self, loss):
        self.fabric.backward(loss)

    def clip(self):
        self.fabric.clip_gradients(self.model, self.optimizer, max_norm=MAX_NORM)


class Alone(Loop):
    """The whole step in rank 0's one thread, while the other rank idles."""

    def __init__(self, work):
        model = work.build_model()
        super().__init__(work, model, torch.optim.AdamW(model.parameters(), RATE, fused=True))

    def share(self, rows):
        return rows

    def step(self):
        return super().step() if dist.get_rank() == 0 else 0


class PassesAlone(Loop):
    """The limit: forward and backward passes, with no communication, clipping or optimizer."""

    def __init__(self, work):
        model = work.build_model()
        super().__init__(work, model, SimpleNamespace(step=lambda: None, zero_grad=model.zero_grad))

    def clip(self):
        pass


class BareTorchFsdp(Loop):
    def __init__(self, work):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = work.build_model()
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
        super().__init__(work, model)


class BareFairScale(Loop):
    """FairScale's own class, with no more of accel than lets it run on the CPU."""

    def __init__(self, work, **options):
        from fairscale.nn import FullyShardedDataParallel

        from accel.backends.fairscale_cpu import NoStreams, adapt_fairscale

        class OnCpu(FullyShardedDataParallel):
            pass

        for name in ("_post_backward_hook", "_free_full_params", "clip_grad_norm_"):
            setattr(OnCpu, name, _within(NoStreams, getattr(OnCpu, name)))
        cpu = torch.device("cpu")
        adapt_fairscale(cpu)

        model = work.build_model()
        model.blocks = nn.ModuleList(OnCpu(block, compute_device=cpu) for block in model.blocks)
        super().__init__(work, OnCpu(model, compute_device=cpu, **options))

    def clip(self):
        self.model.clip_grad_norm_(MAX_NORM)


def _within(context, function):
    def call(*args, **kwargs):
        with context():
            return function(*args, **kwargs)

    return call


class HandSplit(Loop):
    """Equal stages cut by hand, under one of torch's schedules. The model's embeddings must not be tied."""

    # For each of torch's schedules, the rank of each stage.
    RANKS = MappingProxyType({"1F1B": [0, 1], "Interleaved1F1B": [0, 1, 0, 1], "ZBVZeroBubble": [0, 1, 1, 0]})

    def __init__(self, work, schedule="1F1B"):
        from torch.distributed import pipelining

        model = work.build_model()
        ranks = self.RANKS[schedule]
        parts = runs_of(list(model.blocks), len(model.blocks) // len(ranks))
        parts[0].insert(0, model.embeddings)
        parts[-1] += [model.norm, model.head]
        own = {index: nn.Sequential(*part) for index, part in enumerate(parts) if ranks[index] == dist.get_rank()}
        layers = nn.ModuleList(own.values())
        super().__init__(work, layers, torch.optim.AdamW(layers.parameters(), RATE, fused=True))
        self.has_first = 0 in own
        self.has_last = len(parts) - 1 in own

        def loss(logits, labels):
            return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

        stages = [pipelining.PipelineStage(part, index, len(parts), torch.device("cpu")) for index, part in own.items()]
        schedule_class = getattr(pipelining, f"Schedule{schedule}")
        self.schedule = schedule_class(stages if len(stages) > 1 else stages[0], work.rows // work.batch_size, loss)

    def step(self):
        rows = next(self.steps)

        # torch's schedule takes microbatches of one shape.
        length = self.work.reader["sequence_length"]
        batch = {key: nn.functional.pad(value, (0, length - value.shape[1])) for key, value in pad(rows).items()}
        inputs = [batch["tokens"]] if self.has_first else []
        self.schedule.step(*inputs, target=batch["labels"] if self.has_last else None)

        squares = nn.utils.get_total_norm([parameter.grad for parameter in self.model.parameters()]) ** 2
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(self.model.parameters(), MAX_NORM, squares.sqrt())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(len(row["tokens"]) for row in rows)

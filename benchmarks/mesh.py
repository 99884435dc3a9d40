"""Tensor and context parallelism on rows of 4,096 tokens: `python -m benchmarks.mesh [--tiny] [CASE...]`."""

import re
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import accel
from accel.common.processes import return_freed_memory
from accel.testing import run_distributed
from benchmarks.harness import MAX_NORM, RATE, Accel, parse_command, race, report

LLAMA = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "vocab_size": 4096}
TINY_LLAMA = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
TENSOR = {"type": "mesh", "tensor_parallel": 2}
CONTEXT = {"type": "mesh", "context_parallel": 2}
ROUNDS = 11


def random_rows(length, words):
    """(rows, length + 1)"""
    return torch.randint(words, (4 * ROUNDS, length + 1), generator=torch.Generator().manual_seed(0))


class RandomRows(accel.DatasetReader):
    def __init__(self, length, words):
        super().__init__()
        self._rows = random_rows(length, words)

    def read(self, path):
        for row in self._rows.tolist():
            yield {"tokens": row[:-1], "labels": row[1:]}


accel.DatasetReader.register("random_rows")(RandomRows)


@dataclass(frozen=True)
class LongRows:
    """A Llama with random weights, on one row a step."""

    folder: str
    length: int
    words: int
    rows = 1

    def config(self, accelerator):
        return {
            "dataset_reader": {"type": "random_rows", "length": self.length, "words": self.words},
            "train_data_path": f"{self.folder}/config.json",
            "model": {"type": "huggingface", "model_name": self.folder, "task": "causal_lm"},
            "data_loader": {"global_batch_size": 1, "batch_size": 1},
            "trainer": {"optimizer": {"type": "adamw", "lr": RATE}, "grad_norm": MAX_NORM},
            "distributed": {"ddp_accelerator": accelerator},
        }

    def load(self, **options):
        return hf.LlamaForCausalLM.from_pretrained(self.folder, use_cache=False, **options).train()


# Bare loops on torch's parts.


class BareLoop:
    def __init__(self, work, model):
        self.model = model
        self.losses = []
        self._rows = iter(random_rows(work.length, work.words))
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, fused=True)

    def step(self):
        row = next(self._rows)[None]
        self.losses.append(self.forward_backward(row[:, :-1], row[:, 1:]))
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return row.shape[1] - 1


class BareTensor(BareLoop):
    """torch's styles, with the loss split by words; with `splits_tokens`, sequence parallelism too."""

    def __init__(self, work, splits_tokens):
        model = work.load()
        mesh = init_device_mesh("cpu", (2,))
        between = Shard(1) if splits_tokens else Replicate()
        plan = {
            "self_attn.[qkv]_proj": ColwiseParallel(),
            "self_attn.o_proj": RowwiseParallel(output_layouts=between),
            "mlp.gate_proj": ColwiseParallel(),
            "mlp.up_proj": ColwiseParallel(),
            "mlp.down_proj": RowwiseParallel(output_layouts=between),
            # One input for the layers that read it, so that its gradient is summed once.
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": between},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
            ),
            "mlp": PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate()),
            "*_layernorm": SequenceParallel() if splits_tokens else _Replicated(),
        }
        for layer in model.model.layers:
            parallelize_module(layer, mesh, plan)
        ends = {
            "model.embed_tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
            "model.norm": SequenceParallel() if splits_tokens else _Replicated(),
            "lm_head": ColwiseParallel(input_layouts=between, use_local_output=False),
        }
        parallelize_module(model, mesh, ends)
        super().__init__(work, model)

    def forward_backward(self, tokens, labels):
        positions = torch.arange(tokens.shape[1])[None]
        body = self.model.model
        hidden = body.embed_tokens(tokens)
        angles = body.rotary_emb(hidden, positions)
        for layer in body.layers:
            hidden = layer(hidden, position_embeddings=angles)
        with loss_parallel():
            loss = F.cross_entropy(self.model.lm_head(body.norm(hidden)).flatten(0, 1), labels.flatten())
            loss.backward()
        return loss.full_tensor().item()


class _Replicated(SequenceParallel):
    """A norm on whole rows. Its weight is a DTensor all the same, as clipping wants all gradients to be."""

    @staticmethod
    def _prepare_input_fn(sequence_sharding, module, inputs, mesh):
        return DTensor.from_local(inputs[0], mesh, [Replicate()], run_check=False)


def _exchanged(tensor, cut, joined):
    outgoing = torch.stack(tensor.chunk(2, cut))
    return torch.cat(all_to_all_single(torch.empty_like(outgoing), outgoing).unbind(), joined)


def _attend_over_both_ranks(module, query, key, value, attention_mask, scaling, **unused):
    query, key, value = (_exchanged(tensor, 1, 2) for tensor in (query, key, value))  # (rows, heads / 2, length, size)
    attended = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return _exchanged(attended, 2, 1).transpose(1, 2), None


class BareContext(BareLoop):
    """FSDP2, with tokens exchanged for heads around attention. torch's own context parallelism has no CPU path."""

    def __init__(self, work):
        hf.AttentionInterface.register("exchanged", _attend_over_both_ranks)
        model = work.load(attn_implementation="exchanged")
        mesh = init_device_mesh("cpu", (2,))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
        super().__init__(work, model)

    def forward_backward(self, tokens, labels):
        own = torch.arange(tokens.shape[1]).chunk(2)[dist.get_rank()]
        logits = self.model(tokens[:, own], position_ids=own[None]).logits
        loss = F.cross_entropy(logits.flatten(0, 1), labels[:, own].flatten())
        loss.backward()
        total = loss.detach() / 2
        dist.all_reduce(total)
        return total.item()


# The cases.


def memory(work, rounds):
    print(f"\nThe peak of a step on one row of {work.length:,} tokens, above what a rank holds between steps")
    layouts = {
        "one process": ("torch", 1),
        "tensor_parallel 2": (TENSOR, 2),
        "  without slice_activations": (TENSOR | {"slice_activations": False}, 2),
        "context_parallel 2": (CONTEXT, 2),
    }
    peaks = {}
    for name, (backend, count) in layouts.items():
        peaks[name] = max(run_distributed(partial(_peak_of_a_step, work, backend), count, 600, device="cpu"))
        print(f"  {name:<30}{peaks[name]:>7,.0f} MB  {peaks[name] / peaks['one process']:.2f}", flush=True)


def _peak_of_a_step(work, backend, job):
    return_freed_memory()
    loop = Accel(work, backend)
    loop.step()  # the optimizer makes its state
    Path("/proc/self/clear_refs").write_text("5")  # Linux starts the peak again from here
    before = _megabytes("VmRSS")
    loop.step()
    return max(_megabytes("VmHWM") - before, 1)


def _megabytes(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def speed(kind, work, rounds):
    run_distributed(partial(_race, kind, work, rounds), 2, 3600, device="cpu")


def _race(kind, work, rounds, job):
    torch.set_num_threads(1)
    if kind == "tensor":
        ours = Accel(work, TENSOR)
        bare = {"torch's styles": BareTensor(work, False), "with sequence parallelism": BareTensor(work, True)}
    else:
        ours = Accel(work, CONTEXT)
        bare = {"FSDP2 and all_to_all": BareContext(work)}
    report(f"{kind}_parallel 2, one row of {work.length:,} tokens a step", race({"accel": ours} | bare, rounds, 1))
    if job.rank == 0:
        for loop in bare.values():  # all must have done the same work
            torch.testing.assert_close(ours.losses(), loop.losses, rtol=1e-3, atol=0)


CASES = {"memory": memory, "tensor": partial(speed, "tensor"), "context": partial(speed, "context")}


def main():
    command = parse_command(__doc__, CASES)
    sizes = TINY_LLAMA if command.tiny else LLAMA
    length = 32 if command.tiny else 4096
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **HEADS, max_position_embeddings=length)).save_pretrained(folder)
        for name in command.cases:
            CASES[name](LongRows(folder, length, sizes["vocab_size"]), 2 if command.tiny else ROUNDS)


if __name__ == "__main__":
    main()

"""A Llama with random weights, in bfloat16 over float32 master weights, with fused AdamW and clipping.

The contenders don't fit on one device together, so they run one after the other, on the same rows in the same order.
"""

import gc
import traceback
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.common import devices
from accel.costs.flops import Arithmetic, peak_flops
from benchmarks.gpu import contenders
from benchmarks.gpu.checks import Line

# The shape of TinyLlama, which has 1.1B parameters.
LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
}
TOY_LLAMA = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
# Below this, a device gets microbatches of a quarter of the size.
ROOMY_BYTES = 70 << 30


@dataclass(frozen=True)
class Work:
    name: str
    llama: dict
    device: torch.device
    longest: int
    is_ragged: bool
    step_rows: int
    batch_size: int
    warm_up_steps: int = 4
    timed_steps: int = 10

    def config(self):
        return transformers.LlamaConfig(**self.llama, max_position_embeddings=self.longest, use_cache=False)

    def rows(self):
        """Ragged lengths are log-normal, as those of instructions and answers are, with a median of a sixth."""
        generator = np.random.RandomState(0)
        count = self.step_rows * (self.warm_up_steps + self.timed_steps)
        lengths = np.full(count, self.longest)
        if self.is_ragged:
            lengths = generator.lognormal(np.log(self.longest / 6), 0.8, count).clip(2, self.longest).astype(int)
        return [torch.from_numpy(generator.randint(1, self.llama["vocab_size"], length)) for length in lengths]

    def timed_rows(self):
        return self.rows()[self.step_rows * self.warm_up_steps :]


def workloads(device):
    if devices.is_host(device):
        fixed = Work("fixed rows", TOY_LLAMA, device, 32, False, 4, 2, warm_up_steps=1, timed_steps=2)
        return fixed, replace(fixed, name="ragged rows", is_ragged=True)
    batch_size = 4 if devices.total_memory(device) >= ROOMY_BYTES else 1
    fixed = Work("fixed rows", LLAMA, device, 2048, False, 16, batch_size)
    ragged = Work("ragged rows", LLAMA, device, 1024, True, 64, 4 * batch_size, warm_up_steps=8, timed_steps=12)
    return fixed, ragged


def run_all(device):
    transformers.logging.set_verbosity_error()
    if devices.is_host(device):
        torch.set_num_threads(1)  # more would only wait for each other over so small a model
    fixed, ragged = workloads(device)
    eager = {"accel": contenders.accel_trainer, "plain loop": contenders.plain_loop}
    compiled = {name: partial(contender, compile=True) for name, contender in eager.items()}
    on_fixed = {
        "accel, packing: false": partial(contenders.accel_trainer, packing=False),
        "transformers' Trainer": contenders.transformers_trainer,
    }
    on_ragged = {
        "plain loop, each step sorted by length": partial(contenders.plain_loop, sort=True),
        "transformers' Trainer, batch_rebalance": partial(contenders.transformers_trainer, rebalance=True),
    }
    yield from race(fixed, eager | on_fixed)
    # cuDNN plans anew for each shape, which would slow the others far more than accel. So nobody gets it here.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield from race(ragged, eager | on_ragged)
    yield from race(replace(fixed, name="fixed rows, compiled"), compiled)


def race(work, entrants, shows_peak=True):
    """The first entrant is accel. Each gives the real tokens that it trained on in a second."""
    ours = None
    for name, entrant in entrants.items():
        try:
            speed = entrant(work)
        except Exception as error:  # the rest of the table is still worth having
            traceback.print_exc()
            yield Line(work.name, name, f"FAILED with {type(error).__name__}", has_passed=False)
            continue
        finally:
            free_memory(work.device)
        if name == "accel":
            ours = speed
        parts = [f"{speed:,.0f} tokens/s"]
        if shows_peak and (peak := peak_flops(devices.device_name(work.device))):
            parts.append(f"{speed * flops_per_token(work) / peak:.0%} of the peak")
        if ours and name != "accel":
            parts.append(f"accel is {ours / speed:.2f}x")
        yield Line(work.name, name, ", ".join(parts))


def flops_per_token(work):
    with devices.META:
        arithmetic = Arithmetic.of(transformers.LlamaForCausalLM(work.config()))
    lengths = [len(row) for row in work.timed_rows()]
    return arithmetic.flops(sum(lengths), len(lengths)) / sum(lengths)


def free_memory(device):
    gc.collect()
    if not devices.is_host(device):
        torch.get_device_module(device).empty_cache()

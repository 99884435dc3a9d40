"""Tokens a second and MFU on a real GPU: accel with its defaults, beside a plain loop and TRL, one after the other."""

import importlib.util
import re
import time
import traceback
from functools import partial

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from accel.common import devices
from accel.common.flops import FlopsPerToken, peak_flops
from benchmarks.gpu import contenders, jobs
from benchmarks.gpu.checks import Line


class Stopwatch:
    def __init__(self, device):
        self._device = device

    def __enter__(self):
        devices.synchronize(self._device)
        self._start = time.perf_counter()

    def __exit__(self, *unused):
        devices.synchronize(self._device)
        self.seconds = time.perf_counter() - self._start


def entrants(job, device):
    """The peers run in each way that may be their fastest."""
    ways = {"accel": contenders.accel_trainer}
    if job.task == "causal_lm":
        ways["plain loop"] = partial(contenders.plain_loop, sort=job.is_ragged)
        if not devices.is_host(device):
            ways["plain loop, compiled"] = partial(contenders.plain_loop, sort=job.is_ragged, compile=True)
    if not importlib.util.find_spec("trl"):
        return ways
    ways["TRL"] = contenders.trl_grpo if job.task == "grpo" else contenders.trl_trainer
    if job.is_ragged and job.task == "causal_lm":  # its DPO has no padding-free batches
        ways["TRL, batch_rebalance"] = partial(contenders.trl_trainer, strategy="batch_rebalance")
        # transformers runs joined rows in linear time only through flash-attn's package, or flex attention.
        fused = "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "flex_attention"
        attention = "sdpa" if devices.is_host(device) else fused
        ways[f"TRL, padding-free, {attention}"] = partial(
            contenders.trl_trainer, attention=attention, padding_free=True
        )
    return ways


def run_all(device, names=""):
    transformers.logging.set_verbosity_error()
    if devices.is_host(device):
        torch.set_num_threads(1)  # more would only wait for each other over so small a model
    if not importlib.util.find_spec("trl"):
        yield Line("speed", "TRL", "FAILED: it is not installed", has_passed=False)
    for job in (job for job in jobs.SPEED if re.search(names, job.name)):
        job = jobs.as_toy(job) if devices.is_host(device) else job
        # cuDNN plans anew for each shape, which would slow the peers on ragged rows, so they don't get it there.
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(kernels if job.is_ragged else [SDPBackend.CUDNN_ATTENTION, *kernels]):
            yield from race(job, device)


def race(job, device):
    lengths = job.timed_lengths()
    peak = peak_flops(devices.device_name(device))
    ours = None
    for name, entrant in entrants(job, device).items():
        stopwatch = Stopwatch(device)
        try:
            entrant(job, device, stopwatch)
        except Exception as error:  # the rest of the table is still worth having
            traceback.print_exc()
            yield Line(job.name, name, f"FAILED with {type(error).__name__}", has_passed=False)
            continue
        finally:
            contenders.release(device)
        ours = stopwatch.seconds if name == "accel" else ours
        parts = [f"{sum(lengths) / stopwatch.seconds:,.0f} tokens/s"]
        if peak:
            parts.append(f"MFU {model_flops(job, lengths) / stopwatch.seconds / peak:.0%}")
        if ours and name != "accel":
            parts.append(f"accel is {stopwatch.seconds / ours:.2f}x")
        yield Line(job.name, name, ", ".join(parts))


def model_flops(job, lengths):
    """The same for all contenders: every token counts, also a shared one that accel computes once."""
    with devices.META:
        model = transformers.AutoModelForCausalLM.from_config(job.config())
    flops = FlopsPerToken.of(model.requires_grad_(not job.has_lora)).flops(sum(lengths), len(lengths))
    if job.task in ("preference", "grpo"):  # the reference's forward pass, or generation
        flops += FlopsPerToken.of(model.requires_grad_(True)).flops(sum(lengths), len(lengths)) / 3
    return flops

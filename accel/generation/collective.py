"""Running a model's `Decoder` on any layout, for each data-parallel rank's own requests.

- A model that fits is gathered once. Each rank then generates alone, and ranks that were given the same requests
  divide them.
- A model that stays sharded runs in lockstep: before each pass the ranks agree on the host, and one that has finished
  runs a dummy pass.
- A pipeline passes each token through its stages, and each stage caches only its own layers. Where that can't be done,
  all ranks run all requests, and are lent each weight in turn.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from accel.common.errors import ConfigurationError
from accel.common.randomness import seeded
from accel.common.ranks import Ranks
from accel.costs.generation import gathers_whole
from accel.costs.memory import least_usable_memory
from accel.decoding.decoder import Decoder, Forward, RunPass, check_new_tokens, check_requests, run_here
from accel.decoding.sampling import GREEDY, Completion, Request, Sampling
from accel.model import Model
from accel.parallel.lockstep import Lockstep
from accel.parallel.rank_mesh import Group
from accel.parallel.sharded_model import ShardedWrappedModel
from accel.parallel.wrapped_model import DdpWrappedModel
from accel.transforms.module_state import overridden

Samples = list[list[Completion]]

_TRIAL_TOKENS = 8
_PROMPTS_AT_ONCE = 16
_peer_groups: WeakKeyDictionary[DdpWrappedModel, Group | None] = WeakKeyDictionary()


def generate(
    wrapped: DdpWrappedModel,
    requests: Sequence[Request],
    max_new_tokens: int,
    sampling: Sampling = GREEDY,
    *,
    keep_sharded: bool = False,
    max_cached_tokens: int | None = None,
) -> Samples:
    """Collective. Return the samples of each of this rank's requests, of which there may be none.

    Ranks with the same `data_parallel_rank` give the same requests, and get the same samples. Training goes on as if
    this had not been called. A sharded model is gathered for the call if it fits, unless `keep_sharded`. Requests run
    in waves of at most `max_cached_tokens` keys and values; unset, that follows from the device's memory.
    """
    model: Any = wrapped.outline.model if isinstance(wrapped, ShardedWrappedModel) else wrapped.module
    ranks = Ranks()
    ranks.together(partial(_check, model, requests, max_new_tokens, sampling))
    longest = max((len(request.tokens) for request in requests), default=0)
    if not (longest := int(ranks.table([longest]).max())):
        return []

    decoder = None if _has_own_generate(model) else model.generation_decoder(wrapped.device, longest + max_new_tokens)
    call = _Call(model, decoder, max_new_tokens, sampling, max_cached_tokens)
    with _leaving_training_unchanged(wrapped):
        if not wrapped.is_sharded or not ranks.any(not _fits_whole(wrapped, call) or keep_sharded):
            return _on_whole_model(wrapped, call, requests)
        trial = _trial_request(requests)
        with wrapped.autocast():
            if not wrapped.has_stages:
                samples = Lockstep(wrapped, partial(call.trial, trial)).run(partial(call.run, requests))
            elif decoder and wrapped.runs_in_stages(decoder.caching_modules()):
                samples = _through_stages(wrapped, call, requests, trial)
            else:
                return _with_lent_weights(wrapped, call, requests)
    # Context-parallel ranks each computed them all, and some kernels don't repeat themselves to the last bit.
    return _from_json(_peers(wrapped).broadcast(_as_json(samples))) if wrapped.mesh.context > 1 else samples


@dataclass(frozen=True)
class _Call:
    """All arguments but the requests."""

    model: Model
    decoder: Decoder | None
    """`None` for a model that has its own `generate`."""
    max_new_tokens: int
    sampling: Sampling
    max_cached_tokens: int | None

    @property
    def unused_prefixes(self) -> tuple[str, ...]:
        return self.decoder.unused_prefixes if self.decoder else ()

    def run(self, requests: Sequence[Request], run_pass: RunPass = run_here) -> Samples:
        if self.decoder is None:
            return _by_own_generate(self.model, requests, self.max_new_tokens)
        return self.decoder.generate(requests, self.max_new_tokens, self.sampling, self.max_cached_tokens, run_pass)

    def trial(self, request: Request, tokens: int = 2, run_pass: RunPass = run_here) -> None:
        """Make each kind of pass once. The second token may take another way through the model than the first."""
        _Call(self.model, self.decoder, tokens, GREEDY, None).run([request], run_pass)


def _check(model: Any, requests: Sequence[Request], max_new_tokens: int, sampling: Sampling) -> None:
    check_new_tokens(max_new_tokens)
    if not hasattr(model, "generate"):
        raise ConfigurationError(f"generate needs an accel.Model, and was given a {type(model).__name__}.")
    if _has_own_generate(model) and not sampling.is_greedy:
        raise ConfigurationError(
            f"{type(model).__name__} has its own `generate`, which gives only greedy answers. Leave the temperature "
            "at 0; or remove that method, and have `forward(tokens=...)` return the `logits`."
        )
    check_requests(requests)


@contextmanager
def _leaving_training_unchanged(wrapped: DdpWrappedModel) -> Iterator[None]:
    modes = {module: module.training for module in (*wrapped.model.modules(), *wrapped.module.modules())}
    wrapped.model.eval()
    wrapped.sync_buffers()
    try:
        with (
            # Each new length would compile the blocks again, until torch gave up on them for training too.
            torch.compiler.set_stance("force_eager"),
            wrapped.keeping_state(),
            seeded(0),  # if the model draws random numbers in evaluation too, all ranks must draw the same
            torch.no_grad(),
        ):
            yield
    finally:
        for module, is_training in modes.items():
            module.training = is_training


# A whole model.


def _fits_whole(wrapped: DdpWrappedModel, call: _Call) -> bool:
    """Collective. Ranks that share a device would each gather a copy."""
    used = [info for name, info in wrapped.catalog().tensors.items() if not name.startswith(call.unused_prefixes)]
    weights = sum(info.numel * info.dtype.itemsize for info in used)
    return gathers_whole(weights, least_usable_memory(wrapped.device))


def _on_whole_model(wrapped: DdpWrappedModel, call: _Call, requests: Sequence[Request]) -> Samples:
    peers = _peers(wrapped) if wrapped.mesh.ranks_with_same_rows > 1 else None
    with (
        overridden({(wrapped, "ungathered_prefixes"): call.unused_prefixes}),
        wrapped.whole_model() if wrapped.is_sharded else nullcontext(),
        _casting_once(wrapped),
    ):
        own = call.run(requests[peers.rank :: peers.size] if peers else requests)
    if peers is None:
        return own
    shares = [_from_json(share) for share in peers.gather(_as_json(own))]
    return [shares[number % peers.size][number // peers.size] for number in range(len(requests))]


@contextmanager
def _casting_once(wrapped: DdpWrappedModel) -> Iterator[None]:
    """Autocast, with its copies of the weights kept from token to token."""
    if (dtype := wrapped.options.amp_dtype) is None:
        yield
        return
    try:
        with torch.autocast(wrapped.device.type, dtype, cache_enabled=True):
            yield
    finally:
        torch.clear_autocast_cache()  # they have no gradient, and an outer autocast would keep them


def _peers(wrapped: DdpWrappedModel) -> Ranks:
    """Collective. Return the ranks that were given the same requests as this one, of which there are several."""
    if wrapped not in _peer_groups:
        numbers = Ranks().gather(wrapped.data_parallel_rank)
        members = [[rank for rank, its in enumerate(numbers) if its == number] for number in sorted(set(numbers))]
        _peer_groups[wrapped] = Group.among(members)
    group = _peer_groups[wrapped]
    assert group is not None
    return group.ranks


def _as_json(samples: Samples) -> Any:
    return [[astuple(completion) for completion in completions] for completions in samples]


def _from_json(samples: Any) -> Samples:
    return [[Completion(*fields) for fields in completions] for completions in samples]


# A model that stays divided.


def _trial_request(requests: Sequence[Request]) -> Request:
    """Collective. Return the end of some rank's first prompt, the same on all ranks."""
    ends = Ranks().gather([int(token) for request in requests[:1] for token in request.tokens[-_TRIAL_TOKENS:]])
    return Request(next(filter(None, ends)))


def _through_stages(wrapped: DdpWrappedModel, call: _Call, requests: Sequence[Request], trial: Request) -> Samples:
    ranks = Ranks()

    def run_pass(is_real: bool, forward: Forward, choose: Callable[[Tensor], Tensor], rows: int) -> Tensor:
        if is_real and wrapped.lockstep:
            ranks.any(True)
        chosen = torch.empty(rows, 3, dtype=torch.int32, device=wrapped.device)
        return wrapped.pass_through_stages(forward, choose, chosen)

    samples = call.run(requests, partial(run_pass, True))
    while wrapped.lockstep and ranks.any(False):
        call.trial(trial, 1, partial(run_pass, False))
    return samples


def _with_lent_weights(wrapped: DdpWrappedModel, call: _Call, requests: Sequence[Request]) -> Samples:
    """Which weight an operation needs may depend on the rows, as with experts. So all ranks must have the same."""
    ranks = Ranks()
    own = [
        [[*map(int, each.tokens)], [*map(int, each.key)], each.samples, [*map(int, each.stop_tokens)]]
        for each in requests
    ]
    by_rank = dict(ranks.gather([wrapped.data_parallel_rank, own]))
    everyones = [Request(*fields) for number in sorted(by_rank) for fields in by_rank[number]]
    samples = _from_json(ranks.broadcast(_as_json(wrapped.call_module(lambda model: call.run(everyones)))))
    start = sum(len(by_rank[number]) for number in by_rank if number < wrapped.data_parallel_rank)
    return samples[start : start + len(requests)]


# A model with its own `generate`.


def _has_own_generate(model: Any) -> bool:
    return getattr(model.generate, "__func__", None) is not Model.generate


def _by_own_generate(model: Model, requests: Sequence[Request], max_new_tokens: int) -> Samples:
    """That tells neither the log-probabilities, which are NaN here, nor which stop token ended an answer."""
    by_stops: dict[tuple[int, ...], list[int]] = {}
    for number, request in enumerate(requests):
        by_stops.setdefault(tuple(map(int, request.stop_tokens)), []).append(number)

    samples: Samples = [[] for _ in requests]
    for stops, numbers in by_stops.items():
        for start in range(0, len(numbers), _PROMPTS_AT_ONCE):
            some = numbers[start : start + _PROMPTS_AT_ONCE]
            prompts = [[int(token) for token in requests[number].tokens] for number in some]
            answers = model.generate(prompts, max_new_tokens, list(stops))
            for number, prompt, answer in zip(some, prompts, answers, strict=True):
                has_own_positions = getattr(model, "task", None) == "seq2seq"
                is_full = not has_own_positions and len(prompt) + len(answer) > (model.longest_input or math.inf)
                finished = len(answer) < max_new_tokens and not is_full
                tokens = [*map(int, answer), *[*stops, *model.stop_tokens, -1][:finished]]
                completion = Completion(tokens, [math.nan] * len(tokens), finished, math.nan)
                samples[number] = [completion] * requests[number].samples
    return samples

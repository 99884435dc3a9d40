"""The one loop of generation: requests become rows, rows run in waves, and a `Decoder` gives each step's logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.costs.generation import MOST_PREFILLED, PREFILL_SHARE
from accel.decoding.host_linear import fast_linear_layers
from accel.decoding.sampling import Completion, Request, Sampling, choose_tokens, noise_code, read_choices

Forward = Callable[[], Tensor]
"""One pass of the model, which gives logits of (rows, vocabulary). A pipeline's stage may call it more than once."""
RunPass = Callable[[Forward, Callable[[Tensor], Tensor], int], Tensor]
"""Runs a pass, and returns `choose_tokens`' result for its logits, which is of so many rows."""

_STEPS_BETWEEN_LOOKS = 8
"""On a device. Looking for rows that have ended makes the host wait for it."""
_CACHE_SHARE = 0.125
"""Of the device's memory, for the keys and values of a wave whose caller sets no limit."""
_MOST_CACHE_ON_HOST = 2**30
_CHEAP_PADDING = 64
"""This many tokens of padding cost less than one more pass."""
_FAILED_WAVE = "accel_failed_wave"


@dataclass
class Row:
    """A sample that is being generated."""

    request: int
    prompt: Sequence[int]
    stop_tokens: frozenset[int]
    code: int
    budget: int
    """The most tokens that it may get."""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    entropy: float = 0.0

    @property
    def is_stopped(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.stop_tokens

    @property
    def has_ended(self) -> bool:
        return self.is_stopped or len(self.tokens) >= self.budget

    def completion(self) -> Completion:
        return Completion(list(self.tokens), list(self.log_probs), self.is_stopped, self.entropy)


def record(rows: Sequence[Row], steps: Sequence[Tensor]) -> None:
    """Give the rows the tokens of some steps, each up to its end. This waits for the device."""
    for row, choices in zip(rows, read_choices(steps), strict=True):
        for token, log_prob, entropy in choices:
            if row.has_ended:
                break
            row.tokens.append(token)
            row.log_probs.append(log_prob)
            row.entropy += entropy


def steps_between_looks(device: torch.device) -> int:
    return 1 if devices.is_host(device) else _STEPS_BETWEEN_LOOKS


def on_device(numbers: Sequence[Any], device: torch.device) -> Tensor:
    """Return whole numbers as a tensor, without waiting for the device."""
    return torch.tensor(numbers, dtype=torch.long, device=devices.HOST).to(device, non_blocking=True)


def padded(prompts: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Return (prompts, longest). Padding is on the right, where a causal model never looks."""
    width = max(map(len, prompts))
    return on_device([[*prompt, *[0] * (width - len(prompt))] for prompt in prompts], device)


def run_here(forward: Forward, choose: Callable[[Tensor], Tensor], rows: int) -> Tensor:
    return choose(forward())


class Decoder:
    """Generates with one model, as it is: the caller sets evaluation mode and the precision.

    A subclass implements `begin`, `prefill`, `keep` and `step`, or else all of `complete`.
    """

    most_rows = 512
    """Of a wave. More rows gain little speed, and each has logits."""
    token_bytes = 1
    """Of the keys and values of one token."""
    unused_prefixes: tuple[str, ...] = ()
    """No pass uses the parameters whose names start so, such as a teacher's. They need not be gathered."""

    def __init__(self, device: torch.device, stop_tokens: Sequence[int], longest_input: int | None) -> None:
        self.device = device
        self.stop_tokens = stop_tokens
        self.longest_input = longest_input

    @torch.no_grad()
    def generate(
        self,
        requests: Sequence[Request],
        max_new_tokens: int,
        sampling: Sampling,
        max_cached_tokens: int | None = None,
        run_pass: RunPass = run_here,
    ) -> list[list[Completion]]:
        """Return each request's samples. `max_cached_tokens` bounds the keys and values of a wave."""
        check_requests(requests)
        if max_cached_tokens is None:  # not by free memory: the same call must make the same waves, and round alike
            memory = devices.total_memory(self.device) * _CACHE_SHARE
            memory = min(memory, _MOST_CACHE_ON_HOST) if devices.is_host(self.device) else memory
            max_cached_tokens = int(memory // self.token_bytes)
        most_prefilled = min(max_cached_tokens // PREFILL_SHARE, MOST_PREFILLED)

        samples = [list(self._rows_of(number, each, max_new_tokens, sampling)) for number, each in enumerate(requests)]
        waiting = sorted((row for rows in samples for row in rows if row.budget), key=lambda row: -len(row.prompt))
        with self.running():
            for wave in self.waves(waiting, max_cached_tokens):
                try:
                    self.complete(wave, sampling, run_pass, most_prefilled)
                except Exception as error:
                    vars(error)[_FAILED_WAVE] = len(wave), _cached_tokens(wave)
                    raise
        return [
            [rows[sample % len(rows)].completion() for sample in range(request.samples)]
            for request, rows in zip(requests, samples, strict=True)
        ]

    def budget(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        """Return how many tokens can be generated. The last is never fed to the model, so it needs no position."""
        room = max_new_tokens if self.longest_input is None else self.longest_input - len(prompt) + 1
        return max(0, min(max_new_tokens, room))

    def _rows_of(self, number: int, request: Request, max_new_tokens: int, sampling: Sampling) -> Iterator[Row]:
        prompt = [int(token) for token in request.tokens]
        stops = frozenset(int(token) for token in (*self.stop_tokens, *request.stop_tokens))
        for sample in range(1 if sampling.is_greedy else request.samples):
            code = noise_code(sampling, request, sample)
            yield Row(number, prompt, stops, code, self.budget(prompt, max_new_tokens))

    def waves(self, rows: Sequence[Row], max_cached_tokens: int) -> Iterator[list[Row]]:
        """Yield the rows that run together. They come longest first, and all are cached as long as the longest.

        A request's samples part only if they don't fit in a wave of their own.
        """

        def fits(wave: list[Row]) -> bool:
            return len(wave) == 1 or (len(wave) <= self.most_rows and _cached_tokens(wave) <= max_cached_tokens)

        wave: list[Row] = []
        for group in _by_request(rows):
            for part in [group] if fits(group) else [[row] for row in group]:
                if wave and not fits(wave + part):
                    yield wave
                    wave = []
                wave += part
        if wave:
            yield wave

    def complete(self, rows: list[Row], sampling: Sampling, run_pass: RunPass, most_prefilled: int) -> None:
        """Generate a wave. Each prompt runs once for all its samples, and rows that have ended are dropped."""
        groups = _by_request(rows)
        prompts = [group[0].prompt for group in groups]
        self.begin(prompts, [len(group) for group in groups], max(row.budget for row in rows))

        def choose(codes: Tensor, position: int, sources: Tensor | None, logits: Tensor) -> Tensor:
            return choose_tokens(logits if sources is None else logits[sources], sampling, codes, position)

        firsts = []
        for part in _prefill_parts(prompts, most_prefilled):
            own = [(place, row.code) for place, group in enumerate(groups[part]) for row in group]
            sources, codes = on_device(own, self.device).unbind(1)
            firsts.append(run_pass(self.prefill(part), partial(choose, codes, 0, sources), len(own)))

        unread = [torch.cat(firsts)]
        codes = on_device([row.code for row in rows], self.device)
        for position in range(1, max(row.budget for row in rows) + 1):
            tokens = unread[-1][:, 0].long()
            if len(unread) == steps_between_looks(self.device) or any(row.budget == position for row in rows):
                record(rows, unread)
                unread = []
                going = [number for number, row in enumerate(rows) if not row.has_ended]
                if not going:
                    return
                if len(going) < len(rows):
                    self.keep(going)
                    kept = on_device(going, self.device)
                    rows, tokens, codes = [rows[number] for number in going], tokens[kept], codes[kept]
            unread.append(run_pass(self.step(tokens), partial(choose, codes, position, None), len(rows)))

    # What a subclass defines.

    def running(self) -> AbstractContextManager[Any]:
        """Return the context of all waves of a call."""
        return nullcontext()

    def caching_modules(self) -> list[nn.Module] | None:
        """Return the modules whose calls keep something for the next pass; `None` if that is not known."""
        return None

    def begin(self, prompts: list[Sequence[int]], samples: list[int], most_steps: int) -> None:
        """Start a wave, whose prompts come longest first, and whose rows are each prompt's samples in turn."""
        raise NotImplementedError

    def prefill(self, part: slice) -> Forward:
        """Return the pass that gives the logits after each of these prompts."""
        raise NotImplementedError

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        raise NotImplementedError

    def step(self, tokens: Tensor) -> Forward:
        """Add a token to each row, (rows,), and return the pass that gives the logits after those."""
        raise NotImplementedError


def check_new_tokens(max_new_tokens: int) -> None:
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        raise ConfigurationError(f"max_new_tokens must be a whole number above 0, not {max_new_tokens!r}.")


def check_requests(requests: Sequence[Request]) -> None:
    for number, request in enumerate(requests):
        if not len(request.tokens):
            raise ConfigurationError(f"generate: prompt {number} has no tokens. Give at least one to go on from.")
        if request.samples < 1:
            raise ConfigurationError(
                f"generate: prompt {number} asks for {request.samples} samples. Ask for one or more."
            )


def wave_at_failure(error: BaseException) -> tuple[int, int] | None:
    """Return the rows and the cached tokens of the wave that raised `error`, or `None` if no wave did."""
    return vars(error).get(_FAILED_WAVE)


def _cached_tokens(wave: Sequence[Row]) -> int:
    prompt_tokens = len({row.request for row in wave}) * len(wave[0].prompt)
    return prompt_tokens + len(wave) * max(row.budget for row in wave)


def _by_request(rows: Sequence[Row]) -> list[list[Row]]:
    return [list(group) for _, group in groupby(rows, lambda row: row.request)]


def _prefill_parts(prompts: Sequence[Sequence[int]], most_tokens: int) -> Iterator[slice]:
    """Cut prompts, which come longest first, into passes with little padding."""
    start = padding = 0
    for number, prompt in enumerate(prompts):
        width = len(prompts[start])
        padding += width - len(prompt)
        tokens = (number - start + 1) * width
        if number > start and (tokens > most_tokens or padding > max(_CHEAP_PADDING, tokens // 8)):
            yield slice(start, number)
            start, padding = number, 0
    yield slice(start, len(prompts))


class RerunningDecoder(Decoder):
    """Has no KV cache: `forward(tokens=...)` runs on the whole text for each token, and gives all `logits`."""

    most_rows = 16

    def __init__(self, model: Any, device: torch.device) -> None:
        super().__init__(device, model.stop_tokens, model.longest_input)
        self._model = model
        if model.alone_above is not None:
            self.most_rows = 1

    def running(self) -> AbstractContextManager[None]:
        return fast_linear_layers(self._model, self.device)

    def caching_modules(self) -> list[nn.Module]:
        return []

    def begin(self, prompts: list[Sequence[int]], samples: list[int], most_steps: int) -> None:
        self._prompts = prompts
        texts = [prompt for prompt, count in zip(prompts, samples, strict=True) for _ in range(count)]
        self._tokens = padded(texts, self.device)  # (rows, longest)
        self._shortfalls = [len(texts[0]) - len(text) for text in texts]
        """How much padding each row has."""
        self._padding = on_device(self._shortfalls, self.device)

    def prefill(self, part: slice) -> Forward:
        prompts = self._prompts[part]
        ends = on_device([len(prompt) - 1 for prompt in prompts], self.device)
        return partial(self._logits_at, padded(prompts, self.device), ends)

    def keep(self, rows: list[int]) -> None:
        spare = min(self._shortfalls[row] for row in rows)
        self._tokens = self._tokens[on_device(rows, self.device), : self._tokens.shape[1] - spare]
        self._shortfalls = [self._shortfalls[row] - spare for row in rows]
        self._padding = on_device(self._shortfalls, self.device)

    def step(self, tokens: Tensor) -> Forward:
        ends = self._tokens.shape[1] - self._padding
        self._tokens = F.pad(self._tokens, (0, 1)).scatter(1, ends[:, None], tokens[:, None])
        return partial(self._logits_at, self._tokens, ends)

    def _logits_at(self, tokens: Tensor, ends: Tensor) -> Tensor:
        # Not through its hooks: the caller of a sharded model is inside them already.
        logits: Tensor = self._model.forward(tokens=tokens)["logits"]  # (rows, length, vocabulary)
        return logits[torch.arange(len(ends), device=self.device), ends]

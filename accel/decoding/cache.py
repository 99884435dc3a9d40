"""A KV cache that holds each prompt once for all its samples, and attention over it.

A layer has two parts: the prompts' keys and values, and each row's own, of the tokens that it has generated. A
prompt's samples attend to it in one matrix product, so it is also read only once a step.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from accel.common import devices
from accel.decoding.decoder import on_device
from accel.kernels.spans import AttentionWindow

_FIRST_CAPACITY = 64
_NEVER = 2**30
"""The position of padding, which no causal query reaches."""


class KeyValueCache:
    """The rows are each prompt's samples in turn. Call `prefilling` or `advance` before each pass."""

    def __init__(self, lengths: Sequence[int], samples: Sequence[int], most_steps: int, device: torch.device) -> None:
        self.is_prefilling = True
        self._lengths = list(lengths)
        self._width = max(lengths)
        self._most_steps = most_steps
        self._device = device
        self._steps = 0
        self._part = slice(None)
        self._shared: dict[Hashable, list[Tensor]] = {}
        """By layer, the keys and the values: (prompts, heads, longest prompt, size)."""
        self._own: dict[Hashable, list[Tensor]] = {}
        """The same for generated tokens: (rows, heads, capacity, size)."""
        self._calls: Counter[int] = Counter()
        self._masks: dict[AttentionWindow, Tensor | None] = {}
        self._arrange([prompt for prompt, count in enumerate(samples) for _ in range(count)])

    def prefilling(self, part: slice) -> None:
        """Begin a pass over these prompts, which are padded on the right."""
        self._part = part
        self._calls.clear()

    def advance(self) -> Tensor:
        """Begin a pass over one more token of each row. Return those tokens' positions: (rows, 1)."""
        self.is_prefilling = False
        self._steps += 1
        self._calls.clear()
        self._masks.clear()
        return self._starts + (self._steps - 1)

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all other rows, and the prompts that have none left."""
        prompts = sorted({self._prompt_of[row] for row in rows})
        if len(prompts) < len(self._lengths):
            _select(self._shared, on_device(prompts, self._device))
            self._lengths = [self._lengths[prompt] for prompt in prompts]
        _select(self._own, on_device(rows, self._device))
        numbers = {prompt: number for number, prompt in enumerate(prompts)}
        self._arrange([numbers[self._prompt_of[row]] for row in rows])

    def store(self, module: object, key: Tensor, value: Tensor) -> None:
        """Keep the keys and values of the prompts that are being prefilled: (prompts, heads, length, size)."""
        layer = self._layer_of(module)
        if layer not in self._shared:
            self._shared[layer] = [_room_for(each, len(self._lengths), self._width) for each in (key, value)]
        for held, new in zip(self._shared[layer], (key, value), strict=True):
            held[self._part, :, : new.shape[2]] = new

    def attend(
        self,
        module: object,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: AttentionWindow,
        scale: float | None = None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Cache the new token, and attend from (rows, heads, 1, size) to (rows, 1, heads, size).

        Keys and values may have fewer heads. `cap` and `sinks` are as in `span_attention`.
        """
        layer = self._layer_of(module)
        shared_keys, shared_values = self._shared[layer]
        own_keys, own_values = self._append(layer, key, value)
        rows, heads, _, size = query.shape
        query = query.reshape(rows, key.shape[1], -1, size).to(own_keys.dtype)  # (rows, key heads, group, size)

        of_prompts = self._by_row(_scores(self._by_prompt(query), shared_keys))
        scores = torch.cat([of_prompts, _scores(query, own_keys)], -1)  # (rows, key heads, group, keys)
        scores *= size**-0.5 if scale is None else scale
        if cap is not None:
            scores = cap * torch.tanh(scores / cap)
        if (hidden := self._hidden_keys(window)) is not None:
            scores.masked_fill_(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat(
                [scores, sinks.to(scores.dtype).view(1, -1, query.shape[2], 1).expand(rows, -1, -1, 1)], -1
            )
        weights = scores.softmax(-1).to(own_values.dtype)

        output = weights[..., self._width : self._width + self._steps] @ own_values
        output += self._by_row(self._by_prompt(weights[..., : self._width]) @ shared_values)
        return output.view(rows, 1, heads, -1)

    def _layer_of(self, module: object) -> Hashable:
        """A module may attend several times in a pass."""
        self._calls[id(module)] += 1
        return id(module), self._calls[id(module)]

    def _append(self, layer: Hashable, key: Tensor, value: Tensor) -> list[Tensor]:
        """Write the new token in place, and return the rows' own keys and values so far. The room grows by doubling."""
        if layer not in self._own:
            capacity = min(_FIRST_CAPACITY, self._most_steps)
            self._own[layer] = [_room_for(each, len(each), capacity) for each in (key, value)]
        elif (capacity := self._own[layer][0].shape[2]) < self._steps:
            more = min(capacity, self._most_steps - capacity)
            self._own[layer] = [F.pad(held, (0, 0, 0, more)) for held in self._own[layer]]
        for held, new in zip(self._own[layer], (key, value), strict=True):
            held.narrow(2, self._steps - 1, 1).copy_(new)
        return [held.narrow(2, 0, self._steps) for held in self._own[layer]]

    def _hidden_keys(self, window: AttentionWindow) -> Tensor | None:
        """Return which keys each row's new token doesn't see, (rows, 1, 1, keys); `None` if it sees all."""
        if window not in self._masks:
            self._masks[window] = None
            if min(self._lengths) < self._width or window.within(self._width + self._steps).is_local:
                shared = torch.arange(self._width, device=self._device)
                own = self._starts + torch.arange(self._steps, device=self._device)  # (rows, steps)
                positions = torch.cat([torch.where(shared < self._starts, shared, _NEVER), own], 1)
                self._masks[window] = ~window.allows(own[:, -1], positions)[:, None, None]
        return self._masks[window]

    # Each prompt has as many slots for queries as the prompt with the most rows. Spare ones hold a copy of any row.

    def _arrange(self, prompt_of: list[int]) -> None:
        self._prompt_of = prompt_of
        self._starts = on_device([self._lengths[prompt] for prompt in prompt_of], self._device)[:, None]
        self._slots = max(Counter(prompt_of).values())
        self._gathers: tuple[Tensor, Tensor] | None = None
        if len(prompt_of) < len(self._lengths) * self._slots:
            firsts = {prompt: row for row, prompt in reversed(list(enumerate(prompt_of)))}
            slots = [prompt * self._slots + row - firsts[prompt] for row, prompt in enumerate(prompt_of)]
            rows = {slot: row for row, slot in enumerate(slots)}
            filled = [rows.get(slot, 0) for slot in range(len(self._lengths) * self._slots)]
            self._gathers = on_device(filled, self._device), on_device(slots, self._device)

    def _by_prompt(self, values: Tensor) -> Tensor:
        """From (rows, heads, group, n) to (prompts, heads, slots * group, n)."""
        values = values if self._gathers is None else values.index_select(0, self._gathers[0])
        return values.unflatten(0, (-1, self._slots)).transpose(1, 2).flatten(2, 3)

    def _by_row(self, values: Tensor) -> Tensor:
        values = values.unflatten(2, (self._slots, -1)).transpose(1, 2).flatten(0, 1)
        return values if self._gathers is None else values.index_select(0, self._gathers[1])


def _room_for(like: Tensor, rows: int, length: int) -> Tensor:
    dtype = devices.autocast_dtype(like.device) or like.dtype
    return like.new_zeros(rows, like.shape[1], length, like.shape[3], dtype=dtype)


def _select(layers: dict[Hashable, list[Tensor]], rows: Tensor) -> None:
    for layer in layers:  # one at a time, so that only one is there twice
        layers[layer] = [held.index_select(0, rows) for held in layers[layer]]


def _scores(query: Tensor, keys: Tensor) -> Tensor:
    """From (a, b, queries, size) and (a, b, keys, size) to (a, b, queries, keys), in at least float32."""
    if query.itemsize < 4 and devices.is_gpu(query.device) and not torch.version.hip:
        # A score that is rounded to bfloat16 moves its weight by some percent. The flash kernels don't round it either.
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.bmm(query.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
        return scores.unflatten(0, query.shape[:2])
    return (query @ keys.mT).to(torch.promote_types(query.dtype, torch.float32))

"""Choosing the kernel for span attention on a device. Queries, keys and values are (tokens, heads, size).

The spans are on the device too, and reading them would make the host wait, so only their shapes are looked at. A GPU
gets the first of FlashAttention and FlexAttention that suits the call and has passed a self-test. The fallback is
unfused attention in tiles.
"""

import logging
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from accel.common import devices
from accel.common.compilation import cause_of
from accel.kernels.attention import Kernel, Scoring, Tile, Tiled, WrittenOut
from accel.kernels.flex_attention import Flex, Visibility
from accel.kernels.spans import AttentionTables, AttentionWindow, Order, lay_out

logger = logging.getLogger(__name__)

_LARGEST_FLASH_HEAD = 256
_SCORES_IN_A_TILE = 2**25

_passed_trial: dict[tuple[object, ...], bool] = {}
_reported: set[type] = set()


@dataclass(frozen=True)
class Flash:
    """FlashAttention over sequences of variable length, by the operators behind torch's `varlen_attn`."""

    tables: AttentionTables
    reach: AttentionWindow
    scoring: Scoring

    def suits(self, query: Tensor, value: Tensor) -> bool:
        size = query.shape[-1]
        has_head = size == value.shape[-1] and size % 8 == 0 and size <= _LARGEST_FLASH_HEAD
        is_half = query.dtype in (torch.bfloat16, torch.float16)
        is_plain = self.scoring.cap is None and not self.scoring.dropout and self.reach.chunk is None
        return has_head and is_half and is_plain and not self.tables.has_shared_prefix

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sum, *_ = torch.ops.aten._flash_attention_forward(
            query, key, value, *self._sequences(), return_debug_mask=False, **self._options()
        )
        return output, log_sum.t()

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        no_random_state = query.new_empty(2, dtype=torch.uint64), query.new_empty(0)
        tensors = (gradient, query, key, value, output, log_sum.t().contiguous())
        return tuple(
            torch.ops.aten._flash_attention_backward(*tensors, *self._sequences(), *no_random_state, **self._options())
        )

    def _sequences(self) -> tuple[object, ...]:
        """Return `cu_seqlens` and the maximum length for queries and keys, the dropout rate, and causality."""
        bounds = self.tables.bounds
        longest = self.tables.longest_row
        return bounds, bounds, longest, longest, 0.0, self.reach.is_causal

    def _options(self) -> dict[str, float]:
        before = -1 if self.reach.window is None else self.reach.window
        after = 0 if self.reach.is_causal else before
        return {"scale": self.scoring.scale, "window_size_left": before, "window_size_right": after}


def choose_kernel(
    inputs: list[Tensor], tables: AttentionTables, reach: AttentionWindow, scoring: Scoring, is_backward: bool
) -> Kernel:
    query, _, value = inputs
    reach = reach.within(tables.longest_row)
    kinds: list[type[Flash | Flex]] = [Flash] if devices.has_flash_attention(query.device) else []
    kinds += [Flex] if devices.is_gpu(query.device) else []
    for kind in kinds:
        kernel = kind(tables, reach, scoring)
        if kernel.suits(query, value) and _is_sound(kernel, inputs, is_backward):
            return kernel
    return in_tiles(tables, reach, scoring, heads=query.shape[1])


def in_tiles(tables: AttentionTables, reach: AttentionWindow, scoring: Scoring, heads: int) -> Tiled:
    """Build the fallback kernel: square, masked tiles over all pairs of tokens that may be of one row."""
    tokens = len(tables.positions)
    side = math.isqrt(_SCORES_IN_A_TILE // heads)
    tiles = []
    for start in range(0, tokens, side):
        stop = min(start + side, tokens)
        first_key = 0 if tables.has_shared_prefix else max(start - tables.longest_row, 0)
        end_of_keys = stop if reach.is_causal else min(stop + tables.longest_row, tokens)
        for key in range(first_key, end_of_keys, side):
            tiles.append(Tile(slice(start, stop), slice(key, min(key + side, end_of_keys)), key == first_key))

    visibility = Visibility.of(tables, reach)
    indices = torch.arange(tokens, device=tables.positions.device)
    return Tiled(
        WrittenOut(lambda tile: visibility.allows(indices[tile.queries, None], indices[tile.keys]), scoring), tiles
    )


def _is_sound(kernel: Flash | Flex, inputs: list[Tensor], is_backward: bool) -> bool:
    """Try the kernel once for each shape of heads. That also compiles it, so no failure comes in mid-step."""
    scoring = kernel.scoring
    shapes = tuple(tensor.shape[1:] for tensor in inputs)
    case = (type(kernel), inputs[0].device, inputs[0].dtype, shapes, scoring.cap, scoring.dropout, is_backward)
    if case in _passed_trial:
        return _passed_trial[case]

    try:
        fault = None if _agrees_with_tiles(kernel, inputs, is_backward) else "its results are wrong"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler's tool chain may raise anything
        logger.debug("The trial of %s attention failed.", type(kernel).__name__, exc_info=True)
        fault = cause_of(error)
    if fault and type(kernel) not in _reported:
        _reported.add(type(kernel))
        logger.warning("torch's %sAttention fails here (%s), so a slower kernel is used.", type(kernel).__name__, fault)
    _passed_trial[case] = fault is None
    return fault is None


def _agrees_with_tiles(kernel: Flash | Flex, like: list[Tensor], is_backward: bool) -> bool:
    device = like[0].device
    heads = like[0].shape[1]
    generator = torch.Generator(devices.HOST).manual_seed(0)
    # The rows are long enough for blocks that are skipped, masked and full.
    apart = Order.apart([300, 14, 157])
    causal = apart if isinstance(kernel, Flash) else Order(rows=[0, 1, 2], reused=[0, 140, 9], lengths=[300, 170, 50])
    cases = [
        (causal, AttentionWindow(True)),
        (causal, AttentionWindow(True, 5)),
        (apart, AttentionWindow(False)),
        (apart, AttentionWindow(False, 5)),
    ]

    errors = []
    for order, reach in cases:
        tables = AttentionTables(*(table.to(device) for table in lay_out(order, (3, 300)).for_attention()))
        shapes = [(order.tokens, *tensor.shape[1:]) for tensor in like] + [(order.tokens, heads, like[2].shape[2])]
        with devices.HOST:
            *inputs, gradient = (torch.randn(shape, generator=generator).to(device, like[0].dtype) for shape in shapes)
            seeds = torch.randint(2**31, (1, heads, order.tokens), generator=generator).to(device, torch.int32)
        scoring = kernel.scoring
        if scoring.dropout:
            scoring = replace(scoring, seeds=seeds, positions=tables.positions.long())
        if scoring.scale > (usual := like[0].shape[-1] ** -0.5):  # or one key would take nearly all of each softmax
            inputs[0] *= usual / scoring.scale

        tried = type(kernel)(tables, reach, scoring)
        plain = in_tiles(tables, reach, scoring, heads)
        expected: tuple[Tensor, ...] = plain.forward(*inputs)
        if is_backward:
            arguments = (gradient, *inputs, expected[0].to(gradient.dtype), expected[1])
            found, expected = tried.backward(*arguments), plain.backward(*arguments)
        else:
            found = tried.forward(*inputs)
        errors += [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected, strict=True)]
    # bfloat16 has 8 bits, and a key that is seen wrongly changes a result by about its size.
    return bool((torch.stack(errors) <= 0.03).all())

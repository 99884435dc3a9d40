"""Span attention by torch's FlexAttention, and the mask that it takes."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from accel.common.arithmetic import ceil_div
from accel.common.compilation import autograd_within_operator, compiler_settings, require_compiler
from accel.kernels.attention import Scoring
from accel.kernels.dropout_masks import column_bits, survives, threshold_of
from accel.kernels.spans import AttentionTables, AttentionWindow

# The attention mask of packed tokens, as tensors on the device, for kernels that never read the spans on the host.


BLOCK = 128
"""The tokens along each side of a block, which FlexAttention skips or computes whole."""


class Visibility(NamedTuple):
    """Each is int32 (tokens,). A key is seen by one contiguous run of queries, where it is within their window."""

    first_query: Tensor
    end_of_queries: Tensor
    positions: Tensor
    lowest_position: Tensor
    """The lowest position of a key in this query's window."""
    highest_position: Tensor

    @staticmethod
    def of(tables: AttentionTables, reach: AttentionWindow) -> "Visibility":
        positions = tables.positions
        lowest = torch.zeros_like(positions)
        highest = torch.full_like(positions, tables.longest_row)
        if reach.chunk is not None:
            lowest = positions - positions % reach.chunk
            highest = lowest + (reach.chunk - 1)
        if reach.window is not None:
            lowest = torch.maximum(lowest, positions - reach.window)
            highest = torch.minimum(highest, positions + reach.window)
        # A span's ancestors come before it, so the order of the packed tokens is the causal one.
        own = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        first = own if reach.is_causal else tables.span_starts.clone()
        return Visibility(first, tables.subtree_ends.clone(), positions.clone(), lowest, highest)

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Whether each query attends to each key. Both are indices of packed tokens, and broadcast together."""
        position = self.positions[key]
        is_in_row = (self.first_query[key] <= query) & (query < self.end_of_queries[key])
        return is_in_row & (self.lowest_position[query] <= position) & (position <= self.highest_position[query])

    def blocks(self) -> tuple[Tensor, Tensor]:
        """Return the blocks that need the mask, and those that allow all pairs: each (query blocks, key blocks).

        They follow from each block's extremes, so no table of all pairs of tokens is made.
        """
        tokens = len(self.positions)
        count = max(ceil_div(tokens, BLOCK), 2)  # a size of 1 would be compiled apart
        tables = torch.stack(self)
        last = tables[:, -1:].expand(-1, count * BLOCK - tokens)
        least, most = (Visibility(*each) for each in torch.cat([tables, last], 1).view(5, count, BLOCK).aminmax(dim=2))
        starts = torch.arange(count, device=tables.device) * BLOCK
        query_start = starts[:, None]
        query_end = query_start + BLOCK

        some = (least.first_query < query_end) & (query_start < most.end_of_queries) & (starts < tokens)
        some &= (least.lowest_position[:, None] <= most.positions) & (least.positions <= most.highest_position[:, None])
        full = (most.first_query <= query_start) & (query_end <= least.end_of_queries) & (starts + BLOCK <= tokens)
        full &= (most.lowest_position[:, None] <= least.positions) & (most.positions <= least.highest_position[:, None])
        return some & ~full, full


# Span attention by torch's FlexAttention, for what the flash kernel lacks: prefixes, float32, a cap and dropout.
#
# The mask says which queries see a prefix, so its keys and values are held once, and the kernel sums their gradient
# over all those queries in float32.


_SMALLEST_HEAD = 16
_MOST_GRAPHS = 256  # one for each shape of heads, type, cap and rate of dropout that a process meets

_BLOCK_LISTS = [f"{kind}_{table}" for kind in ("kv", "full_kv", "q", "full_q") for table in ("num_blocks", "indices")]

_masks = WeakIdKeyDictionary()
"""Block masks, cached by a microbatch's table of positions and then by attention window: all layers share them."""


@dataclass(frozen=True)
class Flex:
    tables: AttentionTables
    reach: AttentionWindow
    scoring: Scoring

    def suits(self, query: Tensor, value: Tensor) -> bool:
        is_wide_enough = min(query.shape[-1], value.shape[-1]) >= _SMALLEST_HEAD
        # The comparisons at start-up are this small, and in float32. They aren't worth a kernel of their own.
        is_trial = query.dtype == torch.float32 and len(query) <= 2 * BLOCK
        return is_wide_enough and not is_trial and query.dtype != torch.float64 and self.scoring.dropout < 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            return self._run([tensor.detach().contiguous() for tensor in (query, key, value)], repeats_keys=False)

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor
    ) -> tuple[Tensor, ...]:
        """torch offers the backward kernel only through autograd, so the forward one runs again."""
        with autograd_within_operator():
            inputs = [tensor.detach().contiguous().requires_grad_() for tensor in (query, key, value)]
            # One thread block goes through all queries that see a key. With grouped heads it would go through all
            # the group's heads too, and the device would stand idle behind the few blocks of a shared prefix.
            own_output, own_sum = self._run(inputs, repeats_keys=True)
            # Sinks have taken a part of each softmax since; without them, the share is 1.
            share = (own_sum.detach() - log_sum).exp()  # (tokens, heads)
            grad_log_sum = (1 - share) * torch.linalg.vecdot(gradient, output)
            grad_output = torch.mul(gradient, share.unsqueeze(-1), out=torch.empty_like(own_output.detach()))
            return torch.autograd.grad([own_output, own_sum], inputs, [grad_output, grad_log_sum])

    def _run(self, inputs: list[Tensor], repeats_keys: bool) -> tuple[Tensor, Tensor]:
        scoring = self.scoring
        visibility, blocks = self._mask()
        noise: list[Tensor] = []
        if scoring.seeds is not None and scoring.positions is not None:
            noise = [scoring.seeds[0].t().contiguous(), column_bits(scoring.positions)]  # (tokens, heads), (tokens,)
        for tensor in (*inputs, *visibility, *noise):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        for tensor in blocks:
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(2, tensor.dim())))

        # A pass that turns the compiler off, as those at start-up do, must not get the form that holds all scores.
        with torch.compiler.set_stance("default"), compiler_settings(recompile_limit=_MOST_GRAPHS):
            settings = (scoring.scale, scoring.cap, scoring.dropout, repeats_keys)
            output, log_sum = _compiled_attention()(*inputs, visibility, blocks, noise, *settings)
        return output, log_sum

    def _mask(self) -> tuple[Visibility, list[Tensor]]:
        known = _masks.setdefault(self.tables.positions, {})
        if self.reach not in known:
            visibility = Visibility.of(self.tables, self.reach)
            masked, full = visibility.blocks()
            listed = [table for blocks in (masked, full, masked.t(), full.t()) for table in _listed(blocks)]
            known[self.reach] = visibility, listed
        mask: tuple[Visibility, list[Tensor]] = known[self.reach]
        return mask


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Return a `BlockMask`'s tables: each row's block count, (1, 1, rows), and indices, (1, 1, rows, columns)."""
    marks = blocks.contiguous().int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled_attention() -> Any:
    def never_eager(*arguments: Any) -> tuple[Tensor, Tensor]:
        require_compiler()  # eager FlexAttention holds the scores of all pairs of packed tokens
        return _attention(*arguments)

    return torch.compile(never_eager, fullgraph=True, dynamic=False)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visibility: Visibility,
    blocks: list[Tensor],
    noise: list[Tensor],
    scale: float,
    cap: float | None,
    dropout: float,
    repeats_keys: bool,
) -> tuple[Tensor, Tensor]:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    tokens, heads, _ = query.shape
    if repeats_keys and key.shape[1] != heads:
        key, value = (tensor.repeat_interleave(heads // tensor.shape[1], 1) for tensor in (key, value))
    # (1, heads, tokens, size)
    queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))

    def allows(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return visibility.allows(query, key)

    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score if cap is None else cap * torch.tanh(score / cap)

    def dropped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seeds, columns = noise
        is_kept = survives(seeds[query, head], columns[key], threshold_of(dropout))
        return torch.where(is_kept, capped(score, row, head, query, key), -torch.inf)

    lists: dict[str, Any] = {name: blocks[number] for number, name in enumerate(_BLOCK_LISTS)}
    mask = BlockMask(seq_lengths=(tokens, tokens), **lists, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=allows)

    def attend(score_mod: Any) -> tuple[Tensor, Tensor]:
        output, more = flex_attention(
            queries,
            keys,
            values,
            score_mod=score_mod,
            block_mask=mask,
            scale=scale,
            enable_gqa=key.shape[1] != heads,
            return_aux=AuxRequest(lse=True),
            kernel_options={"BACKEND": "TRITON"},  # and no kernel for decoding, which few tokens would get
        )
        assert more.lse is not None
        return output[0].transpose(0, 1), more.lse[0].t()

    output, log_sum = attend(capped)
    if noise:
        # The kernel has no dropout. But the softmax over the kept keys, times their share of the whole sum, is it.
        of_kept, sum_of_kept = attend(dropped)
        factor = ((sum_of_kept - log_sum).exp() / (1 - dropout)).unsqueeze(-1)
        output = (of_kept * factor + 0 * output).to(query.dtype)  # Inductor has no backward pass for the sum alone
    return output.contiguous(), log_sum.contiguous()

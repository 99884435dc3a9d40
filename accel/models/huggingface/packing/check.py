"""Checking that each part of packing gives the same results as the model's own padded pass.

Both passes run on a proxy model, on a few short rows of the data's own tokens that have padding, a shared prefix and a
nested one. They are compared value by value. Effects that need longer rows are checked separately: `traits` reads the
config, the audit tests each mask on a very long row, and `_FarIndices` shifts the packed row to large positions.
"""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel.common import devices, nf4
from accel.data.batching.costs import Packing
from accel.data.collation import IGNORED_LABEL
from accel.models.huggingface import configuration
from accel.models.huggingface.head import Head
from accel.models.huggingface.loading import quietly
from accel.models.huggingface.packing import interface, traits
from accel.models.huggingface.packing.passes import PackableTask, PackedPass, Rules, Text, make_tables
from accel.transforms import frozen
from accel.transforms.patching import remove_patches
from accel.transforms.probe import probing

logger = logging.getLogger(__name__)

_MAX_DENSE_ELEMENTS = 2**16
_RANK = 16

_PREFIX = 3
# Each letter is a token. Packed, there are 29, which matches no size of a model; with the prefixes shared, 20.
_ROWS = ("abcdefghij", "abcdefkl", "abcmno", "pq_rs")
_ANY_VOCABULARY = 256  # for a model that hashes its tokens
_DISTINCT_TOKENS = 19
_FAR = 2**20
# Relative to the values' standard deviation. Rounding is 100 times less, and a wrongly attended token 100 times more.
_TOLERANCE = 1e-3
_NO_INTERFACE = "its layers don't attend through transformers' attention interface"


# The proxy model: a copy with the same code, and random weights that take almost no memory or time.
#
# Whether packing is exact depends on a model's code and not on its weights. Those may be unread, sharded or absent, and
# may hide a difference, as an adapter that starts at zero does. The proxy's weights are the same on every rank.
#
# A large matrix of the proxy is a view of one short vector, and a product with it uses only a few of its rows and
# columns. That is as good a function of each token as any, and is as quick for the largest model as for a small one.


def make_proxy(model: Any, head: Head | None, seed: int) -> Any:
    """Build a proxy model, in evaluation mode. Run it under `running_proxy`."""
    generator = torch.Generator().manual_seed(seed)
    copies: dict[int, Any] = {}
    for name, parameter in model.named_parameters():
        weight = _random_weight(name, nf4.weight_shape(parameter), generator)
        copies[id(parameter)] = nn.Parameter(weight, requires_grad=False)
    for name, buffer in model.named_buffers():
        copies[id(buffer)] = _copy_of_buffer(name, buffer, generator)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and id(value) not in copies:  # a table, or state from an earlier pass
                copies[id(value)] = _copy_of_buffer(name, value.detach(), generator)
    proxy = copy.deepcopy(model, copies).eval()

    for module in proxy.modules():
        forward = vars(module).get("forward")
        if getattr(forward, "__module__", None) == frozen.__name__:
            remove_patches(module)  # the proxy's weights are all float32
    for _, part in configuration.parts(proxy.config):
        part._experts_implementation = "eager"  # the others multiply by all experts' weights at once
    if head is not None:
        _shrink_output_layer(proxy.get_submodule(head.layer), generator)
    return proxy


@contextmanager
def running_proxy() -> Iterator[None]:
    """Run on the CPU in full float32, whatever the run's settings."""
    no_autocast = torch.autocast(devices.HOST.type, enabled=False)
    with probing(nn.Module(), devices.HOST), no_autocast, devices.HOST, quietly(), _ThinProducts():
        yield


def _random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> Tensor:
    if len(shape) < 2:
        return 0.3 * torch.randn(shape, generator=generator) + name.endswith("weight")
    spread = max(shape[-1], 1) ** -0.5
    if shape.numel() <= _MAX_DENSE_ELEMENTS:
        return spread * torch.randn(shape, generator=generator)
    return (spread * torch.randn(sum(shape), generator=generator)).as_strided(shape, [1] * len(shape))


def _copy_of_buffer(name: str, buffer: Tensor, generator: torch.Generator) -> Tensor:
    if not buffer.is_meta:
        return buffer.to(devices.HOST, copy=True)
    if buffer.is_floating_point():
        return torch.rand(buffer.shape, generator=generator)
    if name.endswith("position_ids"):
        return torch.arange(buffer.shape[-1]).expand(buffer.shape)
    return torch.zeros(buffer.shape, dtype=buffer.dtype)


def _shrink_output_layer(output_layer: Any, generator: torch.Generator) -> None:
    """Make the layer read only a few features, since the chunked head multiplies by its weight directly."""
    width = output_layer.weight.shape[1]
    kept = min(width, _RANK)
    for name, layer in output_layer.named_modules():
        if isinstance(layer, nn.Linear) and "lora_B" not in name:
            weight = torch.randn(layer.weight.shape[0], kept, generator=generator) / math.sqrt(kept)
            layer.weight = nn.Parameter(weight, requires_grad=False)
    output_layer.register_forward_pre_hook(lambda module, args: (args[0][..., :kept], *args[1:]))


class _ThinProducts(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and function is F.linear and _is_view_of_vector(args[1]):
            return _thin_product(*args)
        if not kwargs and function is torch.addmm and _is_view_of_vector(args[2]):  # GPT-2's linear layer
            return _thin_product(args[1], args[2].t(), args[0])
        return function(*args, **kwargs or {})


def _is_view_of_vector(weight: Tensor) -> bool:
    return weight.stride() == (1, 1) and min(weight.shape) > _RANK


def _thin_product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    few = F.linear(inputs, weight[:_RANK].contiguous()) * math.sqrt(weight.shape[1] / _RANK)
    return F.linear(few, weight[:, :_RANK].contiguous(), bias)


# The comparison.


def check(
    model: Any, task: PackableTask, head: Head | None, parts: list[str], tokens: Tensor | None, with_types: bool
) -> dict[str, str]:
    """Return a reason for each of `parts` (fields of `Packing`) that is not exact. `tokens` come from the data."""
    with running_proxy(), warnings.catch_warnings(action="ignore"):
        text = _sample(model, task, tokens, with_types)
        reasons = _check_proxy(model, task, head, parts, text, seed=0)
        # Rounding may tip a router's choice between two experts. A true difference shows with any weights.
        if any("differ" in reason for reason in reasons.values()):
            reasons = _check_proxy(model, task, head, parts, text, seed=1)
    return reasons


def reads_padding(model: Any, task: PackableTask, tokens: Tensor | None, with_types: bool) -> bool:
    """Return whether the model's own pass gives a row different values in a padded batch than alone."""

    def differs(seed: int) -> bool:
        proxy = make_proxy(model, None, seed)
        interface.uninstall(proxy)
        stop = -1 if task.predicts_tokens else None  # the last is their mean
        alone = [
            task.trial_values(proxy, _row_of(text, row, length), None)[:stop] for row, length in enumerate(lengths)
        ]
        together = task.trial_values(proxy, text, None)[:stop]
        return bool(together.isfinite().all()) and _difference(together, torch.cat(alone)) is not None

    with running_proxy(), warnings.catch_warnings(action="ignore"):
        try:
            text = _sample(model, task, tokens, with_types)
            lengths = [min(len(row), text.tokens.shape[1]) for row in _ROWS]
            return differs(seed=0) and differs(seed=1)
        except Exception:  # the trainer's probe checks this too
            logger.debug("The proxy model can't run.", exc_info=True)
            return False


def _row_of(text: Text, row: int, length: int) -> Text:
    fields = {name: value for name, value in vars(text).items() if isinstance(value, Tensor)}
    return replace(text, **{name: value[row : row + 1, :length] for name, value in fields.items()})  # type: ignore[arg-type]


def _check_proxy(
    model: Any, task: PackableTask, head: Head | None, parts: list[str], text: Text, seed: int
) -> dict[str, str]:
    reasons: dict[str, str] = {}
    try:
        proxy = make_proxy(model, head, seed)
        interface.uninstall(proxy)
        expected = task.trial_values(proxy, text, None)
    except Exception as error:  # a model's own code may do anything; a true fault of it shows in training
        logger.debug("The proxy model can't run.", exc_info=True)
        return dict.fromkeys(parts, f"it can't be checked on the host ({_named(error)})")

    for part in parts:
        if part == "shares_prefixes" and "joins_rows" in reasons:
            reasons[part] = reasons["joins_rows"]
            continue
        packing = Packing(joins_rows=True, shares_prefixes=part == "shares_prefixes")
        packing = Packing(chunks_head=True) if part == "chunks_head" else packing
        with interface.audited() as audit:
            try:
                reason = _difference(_packed_values(proxy, task, head, text, packing), expected)
                if part == "joins_rows" and not reason:  # an unpacked pass must stay what it was
                    reason = _difference(task.trial_values(proxy, text, None), expected)
            except interface.NotJoinable as error:
                reason = str(error)
            except Exception as error:
                logger.debug("A packed pass fails.", exc_info=True)
                is_unused = packing.joins_rows and not traits.knows_interface(proxy)
                reason = _NO_INTERFACE if is_unused else f"a packed pass fails ({_named(error)})"
            else:
                reason = _NO_INTERFACE if packing.joins_rows and not audit.has_attended else reason
        interface.uninstall(proxy)
        if reason:
            reasons[part] = reason
    return reasons


def _packed_values(proxy: Any, task: PackableTask, head: Head | None, text: Text, packing: Packing) -> Tensor:
    tables = make_tables({"tokens": text}, Rules(packing, always_joins=True, shortest_shared=_PREFIX))
    packed = PackedPass.of(tables, head if packing.chunks_head else None, traits.position_padding(proxy))
    if packing.joins_rows:
        interface.install(proxy)
    is_only_joined = packing.joins_rows and not packing.shares_prefixes
    with _FarIndices(len(packed.texts["tokens"].places)) if is_only_joined else nullcontext():
        return task.trial_values(proxy, text, packed)


def _difference(found: Tensor, expected: Tensor) -> str | None:
    found = found.double()
    expected = expected.double()
    allowed = _TOLERANCE * expected.std() + 1e-5 * expected.abs().max()
    if found.shape == expected.shape and (found - expected).abs().max() <= allowed:
        return None
    return "its results differ from those of its own pass"


def _sample(model: Any, task: PackableTask, tokens: Tensor | None, with_types: bool) -> Text:
    words = _words(model, tokens)
    # A text may hold the padding's token, which some models treat apart wherever it stands.
    spelling = {chr(ord("a") + number): word for number, word in enumerate(words)}
    spelling["_"] = configuration.token_id(model.config, "pad_token_id") or 0
    width = min(len(_ROWS[0]), configuration.longest_input(model) or len(_ROWS[0]))
    rows = [torch.tensor([spelling[letter] for letter in row[:width]]) for row in _ROWS]

    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # (rows, length)
    positions = torch.arange(width).expand_as(padded)
    mask = positions < torch.tensor([len(row) for row in rows])[:, None]
    kinds = getattr(model.config, "type_vocab_size", None) or 2
    types = (positions >= _PREFIX + 1).long().clamp(max=kinds - 1) * mask if with_types else None
    if not task.predicts_tokens:
        return Text(padded, mask.long(), types, is_causal=task.is_causal)
    # Rows that share a token give it different labels.
    labels = torch.tensor(words)[torch.arange(padded.numel()).view_as(padded) % len(words)]
    labels = labels.masked_fill(~mask | (positions == 0) & task.is_causal, IGNORED_LABEL)
    return Text(padded, None if task.is_causal else mask.long(), types, labels, task.is_causal)


def _words(model: Any, tokens: Tensor | None) -> list[int]:
    """Choose token ids for the sample: the data's first, and then others of the vocabulary if it has too few."""
    size = min((len(table) for table in configuration.token_tables(model)), default=_ANY_VOCABULARY)
    padding = configuration.token_id(model.config, "pad_token_id")
    real = [] if tokens is None else tokens.flatten()[:4096].tolist()
    extra = range(size // 2, min(size, size // 2 + 2 * _DISTINCT_TOKENS))
    words = [word for word in dict.fromkeys([*real, *extra]) if 0 <= word < size and word != padding] or [0]
    return [words[number % len(words)] for number in range(_DISTINCT_TOKENS)]


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:100]


class _FarIndices(TorchFunctionMode):
    """Offsets `arange` over the packed tokens, to expose a model that ignores the positions that it is given.

    Llama 4 scales its queries by such numbers, but only from the 8,192nd on.
    """

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result + _FAR if function is torch.arange and len(result) == self._tokens else result

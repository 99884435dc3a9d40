"""Running a transformers model's head only at the targets, and in chunks.

The model is called as usual, but its output layer computes the targets' NLL instead of logits. That happens inside the
layer's own call, where a sharded model has gathered the weight.

Any scaling or soft-capping of the logits must be done in the chunks too. No config entry says so reliably, so it is
found by a probe: the model runs once with its body stubbed out and known values as the output layer's result. That
reads no weight.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.common import devices
from accel.models.huggingface.lora import reduced_inputs
from accel.parallel.head import Logits, is_split_by_words, score_targets
from accel.transforms.patching import Patch, patched

# The smallest shows the scale, the largest the cap, and those between that there is nothing else.
_PROBE_LOGITS = (1e-6, -300.0, -20.0, -1.0, 0.0, 3.0, 50.0, 1e9)


class UnknownHead(Exception):
    """The message says why this model's head can't run in chunks."""


@dataclass
class Scored:
    """Filled in when the context of `scoring` ends."""

    nll: Tensor
    """The NLL of each target, (targets,), or their sum; 0 where the label is -100."""
    likeliest: Tensor
    """The argmax token of each target, (targets,), if it was asked for."""


@dataclass(frozen=True)
class Head:
    """Refers to layers by name, so it also works for a model's copies, and once the model has adapters."""

    layer: str
    """The output layer."""
    entry: str
    """The first layer after the body. From there on, only the targets are computed."""
    scale: float
    cap: float | None

    @staticmethod
    def find(model: Any) -> "Head":
        """Probe the head, or raise `UnknownHead`. Call it before adapters are added and before a backend wraps it."""
        layer = model.get_output_embeddings()
        names = {module: name for name, module in model.named_modules()}
        if layer not in names or type(layer).forward is not nn.Linear.forward:
            raise UnknownHead("its output layer is not a plain linear one")
        called, logits = _probe(model, layer)
        if called.count(layer) != 1 or called[-1] is not layer:
            raise UnknownHead("its logits don't come from one call of its output layer")
        return Head(names[layer], names[called[0]], *_scale_and_cap(logits))

    def is_split(self, model: Any) -> bool:
        """During a pass: whether ranks split the vocabulary, so that calling the layer would gather the logits."""
        return is_split_by_words(model.get_submodule(self.layer).weight)

    @contextmanager
    def scoring(
        self, model: Any, labels: Tensor, places: Tensor | None = None, summed: bool = False, with_argmax: bool = False
    ) -> Iterator[Scored]:
        """Call the model once in this context. Its `logits` then mean nothing, so it must not take a loss of them.

        `places` (targets,) says where each of `labels` is predicted, counting through all rows; a place may repeat.
        Without it, `labels` has an entry for each token. `summed` is faster, where all targets count alike.
        """
        scored = Scored(labels.new_empty(0), labels.new_empty(0))

        def score(hidden: Tensor) -> tuple[Tensor, ...]:
            factors = self.logits(model, hidden)._asdict()
            return tuple(score_targets(**factors, labels=labels.flatten(), summed=summed, with_argmax=with_argmax))

        with self.replaced(model, places, score) as results:
            yield scored
        nll, scored.likeliest = results
        scored.nll = nll.reshape(()) if summed else nll.flatten()

    @contextmanager
    def replaced(
        self, model: Any, places: Tensor | None, function: Callable[[Tensor], tuple[Tensor, ...]]
    ) -> Iterator[list[Tensor]]:
        """Call the model once in this context, and `function` runs in the place of its output layer.

        It gets the hidden states at `places`, (targets, width). The list that is yielded gets its results.
        """
        layer = model.get_submodule(self.layer)
        results: list[Tensor] = []

        def keep_targets(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            hidden = args[0].flatten(0, -2)  # (tokens, width)
            return (hidden if places is None else hidden.index_select(0, places))[None], *args[1:]

        # They leave the layer as its output, which FSDP hooks for the backward pass, and a later stage is sent.
        def take_results(module: nn.Module, args: tuple[Any, ...], output: tuple[Tensor, ...]) -> Tensor:
            results.extend(output)
            return output[0].reshape(1, -1, 1)

        with ExitStack() as contexts:
            contexts.enter_context(model.get_submodule(self.entry).register_forward_pre_hook(keep_targets))
            contexts.enter_context(layer.register_forward_hook(take_results))
            contexts.enter_context(_running(layer, lambda hidden: function(hidden.flatten(0, -2))))
            yield results

    def logits(self, model: Any, hidden: Tensor) -> Logits:
        """During a pass: return the factors of the model's logits for hidden states of (targets, width)."""
        layer = model.get_submodule(self.layer)
        base = getattr(layer, "base_layer", layer)
        return Logits(hidden, base.weight, base.bias, _low_rank_update(layer, hidden), self.scale, self.cap)


def _low_rank_update(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the two low-rank factors of peft's update to the logits, if an adapter is active."""
    if not hasattr(layer, "lora_A") or layer.disable_adapters or layer.merged or not layer.active_adapters:
        return None
    (name,) = layer.active_adapters
    return reduced_inputs(layer, name, hidden), layer.lora_B[name].weight


def _running(module: nn.Module, forward: Callable[..., Any]) -> AbstractContextManager[None]:
    return patched(module, Patch.SUBSTITUTE, lambda unused: forward)


class _BodyOutput:
    """Hidden states, and None for all else that a head may ask of its body."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.zeros(1, 1, 1)

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state, None, None, None)[index]

    def __getattr__(self, name: str) -> None:
        return None


def _probe(model: Any, layer: nn.Module) -> tuple[list[nn.Module], Tensor]:
    """Run the model on stubs. Return the layers called after the body, and its output for `_PROBE_LOGITS`."""
    from transformers import PreTrainedModel

    called: list[nn.Module] = []
    probe = torch.tensor(_PROBE_LOGITS, device=devices.HOST).view(1, 1, -1)
    given = probe.clone()

    def body(*args: Any, **kwargs: Any) -> _BodyOutput:
        called.clear()
        return _BodyOutput()

    def passing(module: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        called.append(module)
        return given if module is layer else hidden

    with ExitStack() as stack, torch.no_grad(), devices.HOST:
        for module in model.modules():
            holds_layer = any(part is layer for part in module.modules())
            if isinstance(module, PreTrainedModel) and not holds_layer:
                stack.enter_context(_running(module, body))
            elif module is layer or (not holds_layer and list(module.parameters())):
                stack.enter_context(_running(module, partial(passing, module)))
        tokens = torch.zeros(1, 1, dtype=torch.long)
        answers = {"decoder_input_ids": tokens} if getattr(model.config, "is_encoder_decoder", False) else {}
        try:
            logits = model(input_ids=tokens, return_dict=True, **answers).logits
        except Exception as error:  # the model's own code, on stand-ins that it never expected
            raise UnknownHead("it does more after its body than call its head, and scale or cap the logits") from error
    if not torch.equal(given, probe):
        raise UnknownHead("it changes its logits in place")
    return called, logits


def _scale_and_cap(logits: Tensor) -> tuple[float, float | None]:
    probe = torch.tensor(_PROBE_LOGITS, dtype=torch.float64, device=devices.HOST)
    if logits.numel() == len(probe) and not logits.is_meta:
        found = logits.flatten().double()
        # Seven digits are float32's, and give back a round number as it stands in the config.
        scale = float(f"{found[0] / probe[0]:.7g}")
        scale = 1.0 if math.isclose(scale, 1, rel_tol=1e-6) else scale
        cap = None if math.isclose(found[-1], scale * probe[-1], rel_tol=1e-5) else float(found[-1])
        expected = scale * probe if cap is None else cap * torch.tanh(scale * probe / cap)
        if torch.allclose(found, expected, rtol=1e-5, atol=0):
            return scale, cap
    raise UnknownHead("it does more to its logits than scale or cap them")

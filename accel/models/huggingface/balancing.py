"""The balancing loss of a mixture of experts, as a loss over the whole step.

It is the product, summed over the experts, of two means over all tokens and layers: how often an expert is chosen, and
its probability. A product of means is no mean over microbatches. But both are sums over rows, so each row's sums are
its features, and the step's loss follows from theirs.
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from accel.common.devices import HOST
from accel.models.huggingface import configuration

_FUNCTION = "load_balancing_loss_func"


@dataclass(frozen=True)
class Balance:
    factor: float
    top_k: int
    """How many experts a token chooses."""

    @staticmethod
    def of(model: Any) -> "Balance | None":
        """`None` unless the model's auxiliary loss is this one and no more, as a trial of its own function shows."""
        forward = inspect.unwrap(type(model).forward)
        is_known_code = forward.__module__.startswith("transformers.") and _FUNCTION in forward.__code__.co_names
        config = configuration.text_part(model.config)
        factor = _setting([model, config], "router_aux_loss_coef", "aux_loss_coef")
        top_k = _setting([model, config], "num_experts_per_tok") or 2  # NLLB's is fixed
        if not is_known_code or factor is None or not isinstance(top_k, int):
            return None
        balance = Balance(factor, top_k)
        return balance if balance._agrees_with(getattr(sys.modules[forward.__module__], _FUNCTION)) else None

    def loss(self, features: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """An encoder and a decoder are each balanced on their own."""
        return self.factor * torch.stack([self._imbalance(sums) for sums in features.values()]).sum()

    def sums(self, layers: Sequence[torch.Tensor] | None, mask: torch.Tensor) -> torch.Tensor:
        """A feature of (rows, 2, experts): how often each expert was chosen, and the sum of its probabilities.

        Each layer's router logits are (rows * length, experts). The `mask` says which of (rows, length) are tokens.
        """
        if not layers:  # a stack may have no layer of experts
            return torch.zeros(mask.shape[0], 2, 1, device=mask.device)
        sums = []
        for logits in layers:
            probabilities = logits.softmax(-1).reshape(*mask.shape, -1).float()  # (rows, length, experts)
            chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(self.top_k).indices, 1.0)
            sums.append(torch.stack([(part * mask[..., None]).sum(1) for part in (chosen, probabilities)], dim=1))
        return torch.stack(sums).sum(0)

    def _imbalance(self, sums: torch.Tensor) -> torch.Tensor:
        choices, probabilities = sums.sum(0)  # each (experts,)
        choices = choices.detach()
        tokens = (choices.sum() / self.top_k).clamp(min=1)
        return len(choices) * (choices / tokens * probabilities / tokens).sum()

    def _agrees_with(self, function: Any) -> bool:
        experts = self.top_k + 3
        generator = torch.Generator().manual_seed(0)
        with HOST:  # a dry run builds the model on a device without values
            layers = tuple(torch.randn(2, 6, experts, generator=generator))
            mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
            try:
                theirs = function(layers, experts, top_k=self.top_k, attention_mask=mask)
            except (TypeError, ValueError, RuntimeError, IndexError):  # it takes other arguments
                return False
            return torch.allclose(self._imbalance(self.sums(layers, mask)), theirs, rtol=1e-5)


def _setting(holders: Sequence[Any], *names: str) -> Any:
    """Most models copy it from wherever their config has it."""
    return next((getattr(holder, name) for holder in holders for name in names if hasattr(holder, name)), None)

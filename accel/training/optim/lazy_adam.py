"""The torch optimizer behind `sparse_adam` and `dense_sparse_adam`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from accel.parallel.state.gradients import local
from accel.parallel.state.sparse_rows import TouchFinder, touched_rows


class LazyAdam(torch.optim.Optimizer):
    """Adam that leaves alone the rows of a sparse embedding, and their moments, in a step that doesn't touch them.

    As in torch's SparseAdam, `eps` is added before the second moment is corrected for its bias.
    """

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps})
        self.touch_finders: dict[torch.Tensor, TouchFinder] = {}
        """For the parameters whose sparse gradients are held as dense ones. The backend fills it."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.tensor(0.0)
            state["exp_avg"] = torch.zeros_like(parameter)
            state["exp_avg_sq"] = torch.zeros_like(parameter)
        state["step"] += 1

        find_touched = touched_rows if gradient.is_sparse else self.touch_finders.get(parameter)
        gradient = local(gradient).to_dense()
        # 1 where the step applies and 0 elsewhere: picking the rows out would make the host wait for the device.
        applies = find_touched(gradient).to(gradient.dtype) if find_touched else gradient.new_ones(())

        beta1, beta2 = group["betas"]
        mean = local(state["exp_avg"]).lerp_(gradient, applies * (1 - beta1))
        mean_square = local(state["exp_avg_sq"]).lerp_(gradient.square(), applies * (1 - beta2))

        count = float(state["step"])
        step_size = group["lr"] * math.sqrt(1 - beta2**count) / (1 - beta1**count)
        local(parameter).addcdiv_(mean * applies, mean_square.sqrt().add_(group["eps"]), value=-step_size)

"""The Muon optimizer (Jordan et al., 2024), which reaches a much lower loss than AdamW in a few hundred steps."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from depthfuse.config.recipe import Recipe
from depthfuse.nn.devices import supports_bfloat16

_MOMENTUM = 0.9  # also Adam's beta1
_MIN_ORTHOGONAL_CHANNELS = 8
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_UPDATE_RMS = 0.2  # Muon's updates are scaled to this typical value, so that both share one learning rate


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Return (B, rows, columns) `matrices` with their singular values moved near 1, by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if is_tall else x


class Muon(torch.optim.Optimizer):
    """Applies Muon to parameters with at least 8 input and output channels, and AdamW to the others.

    A parameter group's boolean key `orthogonal` overrides that choice. Vectors have no weight decay. `dtype` is that
    of the orthogonalization. `torch.optim.Muon` does not support convolutions, and always uses bfloat16, which most
    CPUs only emulate.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self._dtype = dtype

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update all parameters that have a gradient. Return the result of `closure`, which is called first."""
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self._update_group(group)
        return loss

    def _update_group(self, group: dict[str, Any]) -> None:
        """Apply weight decay, and then Muon or Adam, to each parameter of `group` that has a gradient."""
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if matrices := [parameter for parameter in parameters if parameter.ndim > 1]:
            torch._foreach_mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        # Parameters of equal shape are batched, because most are so small that the call overhead dominates.
        muon_batches = defaultdict[torch.Size, list[Tensor]](list)
        adam_parameters = []
        for parameter in parameters:
            has_many_channels = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_ORTHOGONAL_CHANNELS
            if group.get("orthogonal", has_many_channels):
                muon_batches[parameter.shape].append(parameter)
            else:
                adam_parameters.append(parameter)
        for batch in muon_batches.values():
            self._apply_muon(batch, group["lr"])
        if adam_parameters:
            self._apply_adam(adam_parameters, group["lr"])

    def _apply_muon(self, parameters: list[Tensor], learning_rate: float) -> None:
        """Subtract the orthogonalized Nesterov momentum from `parameters`, which all have the same shape."""
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        momentum_buffers = self._get_or_create_state("mean", parameters, torch.zeros_like)
        torch._foreach_lerp_(momentum_buffers, gradients, 1 - _MOMENTUM)
        nesterov_updates = torch.stack(torch._foreach_lerp(gradients, momentum_buffers, _MOMENTUM))
        updates = orthogonalize_matrices(nesterov_updates.flatten(2).to(self._dtype))
        scale = _ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        updates = updates.float().reshape(nesterov_updates.shape)
        torch._foreach_sub_(parameters, updates.unbind(), alpha=learning_rate * scale)

    def _apply_adam(self, parameters: list[Tensor], learning_rate: float) -> None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        adam(
            parameters,
            gradients,
            exp_avgs=self._get_or_create_state("mean", parameters, torch.zeros_like),
            exp_avg_sqs=self._get_or_create_state("square", parameters, torch.zeros_like),
            max_exp_avg_sqs=[],
            state_steps=self._get_or_create_state("step", parameters, lambda parameter: parameter.new_zeros(())),
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=_MOMENTUM,
            beta2=0.99,
            eps=1e-8,
            lr=learning_rate,
            weight_decay=0,
        )

    def _get_or_create_state(
        self, key: str, parameters: list[Tensor], create_state: Callable[[Tensor], Tensor]
    ) -> list[Tensor]:
        """Return each parameter's state under `key`, which checkpoints store."""
        for parameter in parameters:
            if key not in self.state[parameter]:
                self.state[parameter][key] = create_state(parameter)
        return [self.state[parameter][key] for parameter in parameters]


def create_muon(groups: list[dict[str, Any]], recipe: Recipe, device: torch.device) -> Muon:
    """Return Muon for the parameter `groups`, with the recipe's hyperparameters and the fastest dtype on `device`."""
    dtype = torch.bfloat16 if supports_bfloat16(device) else torch.float32
    return Muon(groups, recipe.learning_rate, recipe.weight_decay, dtype)

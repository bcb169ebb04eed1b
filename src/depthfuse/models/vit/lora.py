"""Low-rank adaptation (LoRA; Hu et al., 2021) of frozen linear layers."""

from torch import Tensor, nn


class LoRALinear(nn.Module):
    """A frozen linear layer plus a trainable low-rank update, which starts at zero."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))

    def merge_weights(self) -> nn.Linear:
        """Add the update to the base layer's weight in place, and return that layer."""
        self.base.weight.data += self.up.weight.data @ self.down.weight.data
        return self.base


def get_adapter_state(root: nn.Module) -> dict[str, Tensor]:
    """Return the entries of `root.state_dict()` that belong to the low-rank updates of its submodules."""
    state: dict[str, Tensor] = {}
    for path, module in root.named_modules():
        if isinstance(module, LoRALinear):
            state |= module.down.state_dict(prefix=f"{path}.down.")
            state |= module.up.state_dict(prefix=f"{path}.up.")
    return state


def merge_adapters(root: nn.Module) -> None:
    """Replace each `LoRALinear` in `root` by an equivalent linear layer, so that it adds no inference time."""
    for path, module in list(root.named_modules()):
        if isinstance(module, LoRALinear):
            root.set_submodule(path, module.merge_weights())

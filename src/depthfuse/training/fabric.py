"""Configures Lightning Fabric, which provides device placement, mixed precision and DDP."""

import logging
from typing import Any, Literal

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy

from depthfuse.nn.devices import supports_bfloat16
from depthfuse.training import distributed


class _OneDevicePerNodeEnvironment(LightningEnvironment):
    """Presents each process as a node with one device, which is valid for any launcher and any GPU visibility."""

    creates_processes_externally = True

    def node_rank(self) -> int:
        return distributed.get_rank()

    def local_rank(self) -> int:
        return 0


class _AutocastPrecision(MixedPrecision):
    """Mixed precision that leaves the batch in its own dtypes. Depth and boxes need more than 16 bits."""

    def convert_input(self, data: Any) -> Any:
        return data


def launch_fabric(device: torch.device) -> Fabric:
    """Return a Fabric for `device`, which uses DDP if the process belongs to a launch."""
    for name in ("lightning.fabric", "lightning.pytorch.utilities.rank_zero"):  # Fabric logs its hints to both
        logging.getLogger(name).setLevel(logging.ERROR)
    world_size = distributed.get_world_size()
    fabric = Fabric(
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        num_nodes=world_size,
        strategy=DDPStrategy(find_unused_parameters=True) if world_size > 1 else "auto",
        plugins=[_OneDevicePerNodeEnvironment(), _select_precision(device)],
    )
    fabric.launch()
    return fabric


def _select_precision(device: torch.device) -> Precision:
    """Return bfloat16 where the hardware supports it, float16 on Volta and Turing GPUs, and otherwise float32."""
    name: Literal["bf16-mixed", "16-mixed"]
    if supports_bfloat16(device):
        name = "bf16-mixed"
    elif device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 7:
        name = "16-mixed"
    else:
        return Precision()
    return _AutocastPrecision(name, device.type)

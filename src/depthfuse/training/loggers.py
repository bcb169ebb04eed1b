"""Creates Lightning's experiment loggers by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from depthfuse.errors import DepthfuseError, require_choice
from depthfuse.training import distributed

if TYPE_CHECKING:
    from lightning.fabric.loggers import Logger

_LOGGER_CLASS_NAMES = {
    "tensorboard": "TensorBoardLogger",
    "csv": "CSVLogger",
    "mlflow": "MLFlowLogger",
    "wandb": "WandbLogger",
}


@contextmanager
def open_logger(logger: str | Logger | None, run_directory: Path) -> Iterator[Logger | None]:
    """Yield the logger on rank 0 and None on other ranks, and finalize it with the block's outcome."""
    if isinstance(logger, str):
        require_choice("--logger", logger, _LOGGER_CLASS_NAMES)
    if logger is None or not distributed.is_rank_zero():
        yield None
        return
    if isinstance(logger, str):
        logger = _create_logger(logger, run_directory)
    status = "failed"
    try:
        yield logger
        status = "success"
    finally:
        logger.finalize(status)


def _create_logger(name: str, run_directory: Path) -> Logger:
    from lightning.pytorch import loggers

    service_arguments: dict[str, dict[str, Any]] = {
        "mlflow": {"experiment_name": "depthfuse", "run_name": run_directory.name},
        "wandb": {"save_dir": run_directory, "project": "depthfuse", "name": run_directory.name},
    }
    arguments = service_arguments.get(name, {"save_dir": run_directory, "name": "logs"})
    try:
        return getattr(loggers, _LOGGER_CLASS_NAMES[name])(**arguments)
    except ModuleNotFoundError:
        raise DepthfuseError(f"--logger {name} requires its package. Run `pip install {name}`.") from None

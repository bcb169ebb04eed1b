"""Detects the extras `train`, which holds PyTorch and the libraries that build on it, and `formats`."""

from importlib.util import find_spec

from depthfuse.errors import DepthfuseError, FileError

TRAIN_EXTRA_FIX = 'Run `pip install "depthfuse[train]"`.'

_TRAIN_PACKAGES = ("torch", "torchvision", "timm", "lightning", "onnxscript", "sklearn", "skimage")
_FORMATS_PACKAGES = ("h5py", "imagecodecs", "scipy")


def has_train_extra() -> bool:
    """Return whether all packages of the extra `train` are installed, without importing them."""
    return all(map(find_spec, _TRAIN_PACKAGES))


def require_train_extra(feature: str) -> None:
    """Raise DepthfuseError unless the extra `train` is installed. `feature` is the subject of the message."""
    if not has_train_extra():
        raise DepthfuseError(f"{feature} requires PyTorch and the other packages of the extra train. {TRAIN_EXTRA_FIX}")


def require_formats_extra(source: object, description: str) -> None:
    """Raise FileError unless the extra `formats` is installed. `description` is the kind of file that `source` is."""
    if not all(map(find_spec, _FORMATS_PACKAGES)):
        problem = f"is {description}, which requires the extra formats."
        raise FileError(source, problem, 'Run `pip install "depthfuse[formats]"`.')

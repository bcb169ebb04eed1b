"""The per-image arguments of `Model.predict` and `Model.predict_batch`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from depthfuse.errors import DepthfuseError
from depthfuse.io.files import PathLike
from depthfuse.options.commands import PredictBatchOptions, PredictOptions

_BATCH_PARAMETERS = ("images", "depths", "extras", "estimates", "proposals")  # in the order of `ImageInputs`


class ImageInputs(NamedTuple):
    """The arguments for one image, which the argument parser has converted to NumPy arrays or paths."""

    rgb: NDArray | PathLike
    depth: NDArray | PathLike | None
    extra: NDArray | PathLike | None
    estimate: NDArray | PathLike | None
    proposals: NDArray | PathLike | None


def get_image_inputs(options: PredictOptions) -> ImageInputs:
    """Return the inputs of a single image."""
    return ImageInputs._make(getattr(options, name) for name in ImageInputs._fields)


def split_batch(options: PredictBatchOptions) -> list[ImageInputs]:
    """Return the inputs of each image. Raise DepthfuseError unless each list has one item per image."""
    lists: dict[str, Any] = {name: getattr(options, name) for name in _BATCH_PARAMETERS}
    images = lists["images"]
    # The rows of one image would be valid grayscale images.
    if images and all(np.shape(image)[1:] in ((1,), (3,), (4,)) for image in images):
        raise DepthfuseError("`images` is a single (H, W, C) image. Give a list of images, or call `predict`.")
    for name, values in lists.items():
        if values is None:
            lists[name] = [None] * len(images)
        elif len(values) != len(images):
            raise DepthfuseError(
                f"`{name}` has the length {len(values)}, and `images` has {len(images)}. Give one item for each image."
            )
    return [ImageInputs._make(values) for values in zip(*lists.values(), strict=True)]


@contextmanager
def name_image_index(index: int) -> Iterator[None]:
    """Add the `index` of an image in its batch to a DepthfuseError that the block raises."""
    try:
        yield
    except DepthfuseError as error:
        raise DepthfuseError(f"Image at index {index}: {error}") from None

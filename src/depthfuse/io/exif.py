"""Reads the EXIF orientation tag, and transforms arrays between their stored and displayed orientations."""

from numpy.typing import NDArray
from PIL import ExifTags, Image

from depthfuse.errors import FileError

# An orientation is a transpose, followed by flips. These are the tag's values that include each step.
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
FLIPPED_X_ORIENTATIONS = (2, 3, 6, 7)
FLIPPED_Y_ORIENTATIONS = (3, 4, 7, 8)

_INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # every other orientation is its own inverse


def read_orientation(image: Image.Image, source: object) -> int:
    """Return an image's EXIF orientation, or 1 if it has none. `source` names the image in errors."""
    try:
        return parse_orientation(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # Pillow's parser raises arbitrary built-in exceptions for malformed tags
        fix = "Remove the metadata, for example with `exiftool -all=`, or export the image again."
        raise FileError(source, "has corrupt EXIF metadata, so its orientation is unknown.", fix) from None


def parse_orientation(tag_value: object) -> int:
    """Return the value of an orientation tag. As in image viewers, any value outside 1 to 8 means 1."""
    return int(tag_value) if isinstance(tag_value, int) and 1 <= tag_value <= 8 else 1


def apply_orientation(values: NDArray, orientation: int) -> NDArray:
    """Return a view of a stored (H, W, ...) array in the displayed orientation."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    if orientation in FLIPPED_Y_ORIENTATIONS:
        values = values[::-1]
    if orientation in FLIPPED_X_ORIENTATIONS:
        values = values[:, ::-1]
    return values


def revert_orientation(values: NDArray, orientation: int) -> NDArray:
    """Return a view of a displayed (H, W, ...) array in the stored orientation."""
    return apply_orientation(values, _INVERSE_ORIENTATIONS.get(orientation, orientation))


def convert_to_image_orientation(values: NDArray, orientation: int, image_orientation: int) -> NDArray:
    """Return sensor data in the stored orientation of its image, whose tag is `image_orientation`.

    `orientation` is the data's own tag. Data without one is returned as it is stored.
    """
    if orientation == 1:
        return values
    return revert_orientation(apply_orientation(values, orientation), image_orientation).copy()

"""Converts a prediction to a frame's result: the content of its JSON file, and the source of the per-run files."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np

from depthfuse.io.masks import compute_class_fractions
from depthfuse.structures import Category

if TYPE_CHECKING:
    from depthfuse.inference.prediction import Prediction

DECIMAL_COUNT = 4  # of the floats in a frame's result


def build_frame_result(prediction: Prediction, stream_fields: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the result without any files. `stream_fields` are the `image`, `frame` and `time_s` keys."""
    height, width = prediction.rgb.shape[:2]
    return {
        "image": prediction.image_path,
        **_convert_value(stream_fields or {}),
        "width": width,
        "height": height,
        "depth_source": prediction.depth_source,
        "sensor_dropout": prediction.sensor_dropout,
        "color_dropout": prediction.color_dropout,
        "depth_unit": None,
        "files": {},
        "mask_classes": None if prediction.mask is None else _summarize_mask(prediction),
        "objects": None
        if prediction.objects is None
        else [_convert_value(asdict(item)) for item in prediction.objects],
    }


def get_mask_categories(prediction: Prediction) -> list[Category]:
    """Return the id and the name of each class of the semantic mask. Without `mask_class_ids`, ids are indices."""
    class_ids = prediction.mask_class_ids or range(len(prediction.mask_classes))
    return [Category(class_id, name) for class_id, name in zip(class_ids, prediction.mask_classes, strict=True)]


def _summarize_mask(prediction: Prediction) -> list[dict[str, Any]]:
    """Return the id, the name and the fraction of pixels of each class that occurs in the semantic mask."""
    categories = get_mask_categories(prediction)
    fractions = compute_class_fractions(prediction.mask)
    return [
        {**vars(categories[index]), "share": _convert_value(fractions[index])} for index in np.flatnonzero(fractions)
    ]


def _convert_value(value: Any) -> Any:
    """Return `value` in the types of JSON, with floats rounded to a number of decimals at any magnitude."""
    match value:
        case Mapping():
            return {name: _convert_value(element) for name, element in value.items()}
        case tuple() | list():
            return [_convert_value(element) for element in value]
        case np.generic() | np.ndarray():
            return _convert_value(value.tolist())
        case float():
            return round(value, DECIMAL_COUNT)
        case _:
            return value

"""Decides whether an image that is listed without any shape is background, or has not been annotated yet.

CVAT and most other tools export every image of a task, so only `partially_annotated` distinguishes the two.
"""

from collections.abc import Collection, Sequence

import numpy as np

from depthfuse.datasets.annotations.coco import CocoSource
from depthfuse.datasets.annotations.cvat import CvatSource
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.validation.statistics import DatasetStatistics

_MAX_UNREPORTED_FRACTION = 0.1  # of the listed images that are empty, without `partially_annotated`
_MAX_ACCEPTED_FRACTION = 0.5


def report_images_without_objects(
    samples: Sequence[Sample],
    empty_samples: Collection[Sample],
    config_file: DatasetConfigFile,
    options: DatasetReadOptions,
    diagnostics: Diagnostics,
) -> None:
    """State how the `empty_samples` among `samples` are read, unless dataset.yaml says that they are background."""
    is_partial = config_file.config.partially_annotated
    root = config_file.path.parent
    empty_count = len(empty_samples)
    listed_count = sum(sample.boxes is not None for sample in samples)
    if is_partial:
        annotated_count = listed_count - empty_count
        if 0 < annotated_count < len(samples) and not options.is_label_source:  # `label` reports the same counts
            problem = (
                f"is partially annotated: {len(samples) - annotated_count} of {len(samples)} images have no labels."
            )
            fix = (
                "They are neither learned nor scored as background, so false positives in them are not counted. "
                f"Once all images are annotated, write `partially_annotated: false` in {config_file.path.name}."
            )
            diagnostics.add_warning(root, problem, fix)
    elif is_partial is None and _MAX_UNREPORTED_FRACTION * listed_count < empty_count < listed_count:
        problem = f"lists {empty_count} of {listed_count} images without any object."
        fix = (
            f"In {config_file.path.name}, write `partially_annotated: true` if they have not been annotated yet, or "
            "`partially_annotated: false` if they show only background."
        )
        # An empty file for one image states that it has no object, but an entry in a list of all images does not.
        is_only_listed = any(isinstance(sample.boxes, CocoSource | CvatSource) for sample in empty_samples)
        if empty_count > max(1, _MAX_ACCEPTED_FRACTION * listed_count) and (is_only_listed or options.is_label_source):
            diagnostics.add_error(root, problem, fix)
        else:
            diagnostics.add_warning(root, problem, f"They count as background. {fix}")


def check_background_masks(dataset: Dataset, statistics: DatasetStatistics, diagnostics: Diagnostics) -> None:
    """Add an error for the mask files of a partially annotated dataset in which every pixel is 0.

    A tool writes such a file for each image that is not annotated yet.
    """
    if not dataset.is_partially_annotated or dataset.void == 0:
        return
    pixels = statistics.pixels
    indices = np.setdiff1d(pixels["frame"], pixels["frame"][pixels["value"] != 0])
    paths = [dataset.samples[index].mask for index in indices if isinstance(dataset.samples[index].mask, str)]
    fix = (
        "Delete the masks of the images that are not annotated yet. If the others show only background, write "
        "`partially_annotated: false` in dataset.yaml."
    )
    diagnostics.add_for_files("error", paths, "is an empty mask in a partially annotated dataset.", fix)

"""Opens the dataset that `label` reads, and validates every file before a model runs."""

from dataclasses import dataclass, replace
from pathlib import Path

from depthfuse.config.model_config import ModelConfig
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.datasets.partial_annotations import check_background_masks
from depthfuse.datasets.validation.content_checks import check_boxes
from depthfuse.datasets.validation.instance_masks import check_instance_ids
from depthfuse.datasets.validation.mask_values import resolve_mask_classes
from depthfuse.datasets.validation.scan import compute_statistics
from depthfuse.datasets.validation.statistics import DatasetStatistics, sample_evenly
from depthfuse.errors import DepthfuseError
from depthfuse.inference.depth_unit_check import SAMPLE_FRAME_COUNT, apply_training_unit
from depthfuse.io.depth_alignment import find_misalignment
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.matlab import get_source_path
from depthfuse.options.choices import Task
from depthfuse.options.commands import LabelOptions

_ANNOTATION_TASKS: tuple[Task, ...] = ("segment", "detect", "instance")


@dataclass(frozen=True)
class LabelSource:
    """All splits of a dataset, with all of its annotations, and the statistics of its files."""

    dataset: Dataset
    statistics: DatasetStatistics


def open_label_source(options: LabelOptions, config: ModelConfig | None) -> LabelSource:
    """Return the dataset at `options.data` for the model with `config`. Raise DepthfuseError if it has errors."""
    modality = config.architecture.modality if config else "depth"
    read_options = DatasetReadOptions(
        tasks=_ANNOTATION_TASKS,
        depth_format=DepthFormat.from_options(options),
        void=options.void,
        camera=options.camera,
        modality="any" if modality == "depth" else modality,
        is_label_source=True,
    )
    diagnostics = Diagnostics()
    dataset = open_dataset(options.data, read_options, diagnostics).select_tasks(_ANNOTATION_TASKS)
    _require_output_outside(dataset, Path(options.out or "runs"))
    if config is not None:
        dataset = replace(dataset, depth_format=apply_training_unit(dataset.depth_format, config))
    statistics = compute_statistics(dataset, diagnostics, options.threads)
    if "segment" in dataset.annotated_tasks:
        if dataset.mask_classes is None:
            check_instance_ids(dataset, statistics, diagnostics)
        check_background_masks(dataset, statistics, diagnostics)
        dataset = resolve_mask_classes(dataset, statistics, diagnostics)
    check_boxes(dataset, statistics, diagnostics)  # the copy clips or omits them, so that `check` would accept it
    diagnostics.raise_on_errors()
    _require_aligned_depth(dataset)
    return LabelSource(dataset, statistics)


def _require_aligned_depth(dataset: Dataset) -> None:
    """Raise FileError for depth that `train` would reject as misaligned, and that would shift the segmenter's masks."""
    samples = sample_evenly([sample for sample in dataset.samples if sample.depth], SAMPLE_FRAME_COUNT)
    frames = (dataset.read(replace(sample, mask=None, boxes=None)) for sample in samples)
    if (error := find_misalignment([frame for frame in frames if frame.is_alignment_assumed])) is not None:
        raise error


def _require_output_outside(dataset: Dataset, output_directory: Path) -> None:
    """Raise DepthfuseError if `output_directory` is in the dataset, or in a directory to which that links."""
    sources = (source for sample in dataset.samples for source in (sample.rgb, sample.depth) if source)
    directories = {dataset.root, *(Path(get_source_path(source)).parent for source in sources)}
    resolved_output = output_directory.resolve()
    if any(resolved_output.is_relative_to(directory.resolve()) for directory in directories):
        raise DepthfuseError(
            f"{output_directory} is inside the dataset {dataset.root}, which `label` never changes. "
            "Give --out a directory outside it."
        )

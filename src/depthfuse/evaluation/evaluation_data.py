"""Opens the frames on which a saved model is evaluated."""

from dataclasses import dataclass, replace

from depthfuse.config.architecture import Architecture
from depthfuse.config.model_store import SavedModel
from depthfuse.datasets.builtin import cityscapes
from depthfuse.datasets.class_subsets import select_classes
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset, parse_split_names, resolve_splits
from depthfuse.datasets.splits import apply_saved_split
from depthfuse.errors import DepthfuseError
from depthfuse.evaluation.class_mapping import map_to_model_classes
from depthfuse.inference.depth_unit_check import apply_training_unit
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.files import PathLike
from depthfuse.options.choices import Task, parse_tasks
from depthfuse.options.groups import DatasetOptions
from depthfuse.progress import log


@dataclass(frozen=True)
class EvaluationData:
    """The frames of one split, with their classes in the model's order."""

    dataset: Dataset
    tasks: list[Task]  # those that the model has and the frames are annotated for
    split: str


def open_evaluation_data(saved: SavedModel, data: PathLike, split: str, options: DatasetOptions) -> EvaluationData:
    """Open `split` of the dataset at `data`. Raise DepthfuseError if it shares no requested task with the model."""
    config = saved.config
    architecture = config.architecture
    requested_tasks = parse_tasks(options.task)
    read_options = _build_read_options(architecture, split, requested_tasks or config.tasks, options)
    diagnostics = Diagnostics(read_options.splits)
    dataset = open_dataset(data, read_options, diagnostics)
    diagnostics.raise_on_errors()
    dataset = replace(dataset, depth_format=apply_training_unit(dataset.depth_format, config))
    dataset, split = _select_split(dataset, split, saved)

    # A detector without an instance head is evaluated on its objects' pixels, if that task is requested.
    model_tasks = (*config.tasks, "instance") if "detect" in config.tasks else config.tasks
    tasks = [task for task in read_options.tasks if task in model_tasks and task in dataset.annotated_tasks]
    if not tasks or len(tasks) < len(requested_tasks):
        raise DepthfuseError(
            f"The model has the tasks {', '.join(config.tasks)}, and {split} in {data} has annotations for "
            f"{', '.join(dataset.annotated_tasks) or 'nothing'}. Choose a split and a --task that both have."
        )
    if architecture.uses_external_estimate:
        dataset = dataset.without_depth()
    # Outlines also give the true meters of a detector's objects.
    reads_outlines = "detect" in tasks and {"instance", "depth"} <= set(dataset.annotated_tasks)
    dataset = dataset.select_tasks([*tasks, "instance"] if reads_outlines else tasks)
    dataset = dataset.with_samples(sample for sample in dataset.samples if any(map(sample.has_target, tasks)))
    if architecture.subset:
        class_names = [category.name for category in (*architecture.mask_classes, *architecture.box_classes)]
        dataset = select_classes(dataset, class_names, tasks)
    return EvaluationData(map_to_model_classes(dataset, config, tasks), tasks, split)


def _build_read_options(
    architecture: Architecture, split: str, tasks: tuple[Task, ...], options: DatasetOptions
) -> DatasetReadOptions:
    """Return the options that open `split` with the modality and the box classes that `architecture` takes."""
    box_class_names = [category.name for category in architecture.box_classes]
    return DatasetReadOptions(
        splits=parse_split_names(split),
        tasks=tasks,
        depth_format=DepthFormat.from_options(options),
        void=options.void,
        camera=options.camera,
        modality="none" if architecture.uses_external_estimate else architecture.modality,
        merge_cityscapes_boxes=box_class_names == list(cityscapes.MERGED_BOX_CLASSES),
    )


def _select_split(dataset: Dataset, split: str, saved: SavedModel) -> tuple[Dataset, str]:
    """Return the frames of `split`, and its name.

    A dataset without splits gets those that the model's training generated for it. If the model was not trained on
    it, "val" means all of its frames.
    """
    if dataset.splits == [UNSPLIT]:
        training_digests = saved.config.frame_digests
        split_dataset = None
        if dataset.contains_any_digest(training_digests):
            split_dataset = apply_saved_split(dataset, saved.directory, training_digests)
        if split_dataset is not None:
            dataset = split_dataset
        elif split == "val":
            log.info("%s has no splits, so all of its frames are scored.", dataset.root)
            split = UNSPLIT
    return dataset.select_splits(resolve_splits(dataset, split)), split

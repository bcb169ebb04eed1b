"""Determines which tasks a dataset can train, and which of its samples have targets for them."""

from collections.abc import Collection

from depthfuse.datasets.annotations.formats import describe_formats
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.validation.statistics import DatasetStatistics
from depthfuse.options.choices import Task

_TARGET_NAMES: dict[Task, str] = {"segment": "masks", "detect": "boxes", "instance": "outlines", "depth": "depth"}
_OUTLINES_FIX = (
    "Annotate each object with a polygon or a mask, name instance-id PNGs as `instances: DIRECTORY` in dataset.yaml, "
    "or change --task. Boxes and semantic masks do not separate the objects' pixels."
)


def resolve_tasks(
    dataset: Dataset, train_dataset: Dataset, requested_tasks: tuple[Task, ...], diagnostics: Diagnostics
) -> tuple[Task, ...]:
    """Return `requested_tasks`, or else all tasks that `train_dataset` has targets for. Report missing targets."""
    train_tasks = train_dataset.annotated_tasks
    # After an error, the targets may exist in a file that has already been reported.
    if diagnostics.has_errors:
        return requested_tasks or train_tasks
    if not train_tasks and not requested_tasks:
        fix = (
            f"Add masks/, depth/, or annotations as {describe_formats()}. dataset.yaml can name any directory, "
            "and must name one of instance-id PNGs, as in `instances: DIRECTORY`."
        )
        diagnostics.add_error(dataset.root, "has no annotations or depth for the training images.", fix)
    for task, target_name in _TARGET_NAMES.items():
        if task in train_tasks:
            continue
        # Depth is also an input, so it matters whichever tasks are requested.
        is_relevant = task == "depth" or not requested_tasks
        if task in requested_tasks:
            problem = f"has no {target_name} for the task {task}."
            fix = _OUTLINES_FIX if task == "instance" else "Add them, or change --task."
            diagnostics.add_error(dataset.root, problem, fix)
        elif task != "instance" and train_tasks and is_relevant and task in dataset.annotated_tasks:
            problem = f"has {target_name}, but none for the training images."
            fix = "write `depth: none` in dataset.yaml" if task == "depth" else "name the other tasks with --task"
            diagnostics.add_error(dataset.root, problem, f"Add them, or {fix}.")
    return requested_tasks or train_tasks


def drop_sparse_instance_task(
    dataset: Dataset, tasks: tuple[Task, ...], train_statistics: DatasetStatistics, diagnostics: Diagnostics
) -> tuple[Task, ...]:
    """Return the automatically selected `tasks`, without instance unless most training objects have a mask.

    An instance head determines all boxes, so one that is trained on a few outlines degrades the other objects.
    """
    mask_count = train_statistics.instance_mask_count
    object_count = int(train_statistics.box_counts.total())
    if "instance" not in tasks or diagnostics.has_errors or 2 * mask_count > object_count:
        return tasks
    problem = f"has outlines for only {mask_count} of the {object_count} objects in its training frames."
    fix = "The task instance is not selected. Annotate more than half of them, or name it with --task."
    diagnostics.add_warning(dataset.root, problem, fix)
    return tuple(task for task in tasks if task != "instance")


def drop_samples_without_targets(
    dataset: Dataset,
    tasks: tuple[Task, ...],
    train_splits: Collection[str],
    diagnostics: Diagnostics,
    *,
    has_explicit_tasks: bool,
) -> Dataset:
    """Remove the training and val samples that have no target for `tasks`, and warn about those that lack some."""
    active_splits = {*train_splits, "val", UNSPLIT}
    samples = [sample for sample in dataset.samples if sample.split in active_splits]
    annotation_tasks: list[Task] = [task for task in tasks if task != "depth"]
    annotated_count = sum(_has_any_target(sample, annotation_tasks) for sample in samples)
    # In a sequence with few annotated frames, the frames that have only depth would otherwise dominate training.
    is_sparsely_annotated = not has_explicit_tasks and 0 < 2 * annotated_count < len(samples)
    required_tasks = annotation_tasks if is_sparsely_annotated else tasks

    dropped_images = [sample.rgb for sample in samples if not _has_any_target(sample, required_tasks)]
    if len(dropped_images) == len(samples):
        return dataset
    fix = "Such images are excluded."
    if not dataset.is_partially_annotated:
        fix += " If one shows no object, give it an empty annotation file."
    if is_sparsely_annotated and "depth" in tasks:
        fix += " To train depth on all images, name the tasks with --task."
    reported_tasks = required_tasks
    if dataset.is_partially_annotated and dataset.box_classes:  # opening it has reported the unannotated images
        reported_tasks = annotation_tasks
    else:
        diagnostics.add_for_files("warning", dropped_images, "has no annotations.", fix)
    _warn_about_missing_targets([sample for sample in samples if _has_any_target(sample, reported_tasks)], diagnostics)
    return dataset.with_samples(
        sample
        for sample in dataset.samples
        if sample.split not in active_splits or _has_any_target(sample, required_tasks)
    )


def _has_any_target(sample: Sample, tasks: Collection[Task]) -> bool:
    return any(map(sample.has_target, tasks))


def _warn_about_missing_targets(samples: list[Sample], diagnostics: Diagnostics) -> None:
    """Add a warning for each kind of target that some of `samples` have and others lack."""
    for task, target_name in _TARGET_NAMES.items():
        images = [sample.rgb for sample in samples if not sample.has_target(task)]
        if len(images) == len(samples) or task == "instance":  # outlines are missing where boxes are
            continue
        consequence = (
            "The recipe `fast` estimates it." if task == "depth" else "Such images train only the other tasks."
        )
        diagnostics.add_for_files(
            "warning", images, f"has no {target_name}.", f"{consequence} Add the files, if there are any."
        )

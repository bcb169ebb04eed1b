"""The API function `label`, which adds the labels of models to a copy of a dataset."""

import hashlib
import json
from pathlib import Path
from typing import Any

from depthfuse.config.model_store import SavedModel
from depthfuse.datasets.data_digest import compute_file_digest, describe_dataset
from depthfuse.datasets.dataset import Dataset
from depthfuse.errors import DepthfuseError, require_positive
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.predictor import find_saved_model, open_model
from depthfuse.io.hub import DEFAULT_SEGMENTER
from depthfuse.labeling.box_segmenter import BoxSegmenter
from depthfuse.labeling.dataset_completion import finish_dataset
from depthfuse.labeling.dataset_copy import DatasetCopy
from depthfuse.labeling.frame_labeler import FrameLabeler
from depthfuse.labeling.label_plan import plan_labels
from depthfuse.labeling.label_run import (
    open_label_run,
    read_finished_counts,
    resolve_resumed_options,
    serialize_options,
)
from depthfuse.labeling.label_source import open_label_source
from depthfuse.options.choices import DEFAULT_CONF, REPORT_FILE, Task, parse_tasks
from depthfuse.options.commands import LabelOptions
from depthfuse.options.declaration import expand_options
from depthfuse.options.groups import ObjectOptions
from depthfuse.progress import track_progress


@expand_options(LabelOptions)
def label(options: LabelOptions) -> dict[str, Any]:
    """Write a copy of a dataset in which boxes have instance masks, and unlabeled frames have a model's proposals.

    The source is not changed. Each added label is marked as model-labelled.

    Returns:
        The report as a JSON-serializable dict. `out` is the new dataset, and `page` is the HTML report with the least
        certain frames. Of its `frames`, `with_depth` have depth, `labeled_frames` have got labels, `unlabeled_frames`
        still have none, and `background_frames` were already annotated as empty. `added` counts the new labels by kind.
    """
    require_positive("--threads", options.threads)
    options = resolve_resumed_options(options)
    tasks = _parse_label_tasks(options)
    saved = None if options.model is None else find_saved_model(options.model, options)
    postprocessor = _create_postprocessor(options, saved)
    source = open_label_source(options, saved.config if saved else None)
    dataset = source.dataset
    if saved is None and not {"segment", "detect"} & set(dataset.annotated_tasks):
        raise DepthfuseError(
            f"{dataset.root} has no labels to complete. Draw boxes in a tool such as CVAT, or give --model."
        )
    mask_classes = saved.config.architecture.mask_classes if saved else ()
    plan = plan_labels(dataset, tasks, postprocessor, mask_classes, has_segmenter=options.segmenter != "none")
    input_digest = _compute_input_digest(options, dataset, saved)
    if (counts := read_finished_counts(options, input_digest)) is not None:
        return _build_report(Path(options.out or ""), counts)

    with open_label_run(options, input_digest) as run:
        samples = {index: sample for index, sample in enumerate(dataset.samples) if not run.has_record(index)}
        proposal_indices = [index for index, sample in samples.items() if plan.needs_proposal(sample)]
        outline_indices = [index for index, sample in samples.items() if plan.needs_outlines(sample)]
        model = open_model(options.model, saved, options) if saved and proposal_indices else None
        segmenter = None
        if plan.uses_segmenter and (outline_indices or any(map(plan.needs_objects, samples.values()))):
            segmenter = BoxSegmenter(str(options.segmenter or DEFAULT_SEGMENTER), options.device, options.threads)
        labeler = FrameLabeler(dataset, plan, DatasetCopy(source, run.directory), model, postprocessor, segmenter)
        # Proposals come first, so that the model rejects an implausible depth unit before any file is written.
        # The frames of one stage take about the same time, from which the progress bar extrapolates.
        stages = {"Proposing labels": proposal_indices, "Segmenting boxes": outline_indices, "Copying": list(samples)}
        for title, stage_indices in stages.items():
            indices = [index for index in stage_indices if not run.has_record(index)]
            for index in track_progress(indices, len(indices), title):
                run.write_record(index, labeler.label_frame(index))
        counts = finish_dataset(labeler, run)
        run.write_result(input_digest, counts)
    return _build_report(run.directory, counts)


def _parse_label_tasks(options: LabelOptions) -> tuple[Task, ...]:
    """Return the tasks in `options.task`. Raise DepthfuseError for those that cannot add a label."""
    tasks = parse_tasks(options.task)
    if "depth" in tasks:
        raise DepthfuseError("--task depth is not a label. Choose from segment, detect and instance.")
    if options.model is None and tasks and "instance" not in tasks:
        raise DepthfuseError(f"--task {','.join(tasks)} requires --model. Without it, only `instance` adds labels.")
    return tasks


def _create_postprocessor(options: LabelOptions, saved: SavedModel | None) -> Postprocessor | None:
    if saved is not None:
        return Postprocessor.from_options(saved.config, ObjectOptions(conf=options.conf, classes=options.classes))
    if options.classes is not None or options.conf != DEFAULT_CONF:
        raise DepthfuseError("--conf and --classes select a model's proposals. Give --model, or omit them.")
    return None


def _compute_input_digest(options: LabelOptions, dataset: Dataset, saved: SavedModel | None) -> str:
    """Return a digest of everything that determines the labels, but not of the dataset's location."""
    arguments = serialize_options(options) | {"data": None}
    model_digest = compute_file_digest(str(saved.export_path or saved.weights_path)) if saved else None
    frames = [
        (dataset.get_relative_name(sample), bool(sample.boxes), getattr(sample.camera, "color_camera", None))
        for sample in dataset.samples
    ]
    text = json.dumps([arguments, model_digest, describe_dataset(dataset), repr((frames, dataset.depth_format))])
    return hashlib.sha256(text.encode()).hexdigest()


def _build_report(directory: Path, counts: dict[str, Any]) -> dict[str, Any]:
    return {"out": str(directory), "page": str(directory / REPORT_FILE), **counts}

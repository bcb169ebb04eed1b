"""Completes a labeled dataset from the records of its frames: the COCO files, the settings and the report."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from depthfuse.datasets.annotations.coco import CocoSource
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample
from depthfuse.io.files import write_atomically
from depthfuse.labeling.coco_records import write_coco_file
from depthfuse.labeling.dataset_copy import DatasetCopy
from depthfuse.labeling.frame_labeler import ADDED_COUNT_KEYS, FrameLabeler
from depthfuse.labeling.label_run import LabelRun
from depthfuse.options.choices import REPORT_FILE
from depthfuse.reports.labeling_report import MAX_PREVIEW_COUNT, LabeledFrame, write_labeling_report
from depthfuse.structures import Category

_UNSPLIT_SUBSET = "default"  # CVAT's name for the images of a task without subsets


def finish_dataset(labeler: FrameLabeler, run: LabelRun) -> dict[str, Any]:
    """Write the files that describe all frames, and return the report's counts."""
    dataset = labeler.dataset
    totals: Counter[str] = Counter()
    uncertainties = {}
    listed_indices: dict[str, list[int]] = {}
    for index, sample in enumerate(dataset.samples):
        record = run.read_record(index)
        totals.update(record.added_counts, assumed_alignments=record.is_alignment_assumed)
        if record.uncertainty is not None:
            uncertainties[index] = record.uncertainty
        if record.annotations is not None:
            listed_indices.setdefault(sample.split, []).append(index)
            totals["background_frames"] += not record.annotations and "model_labelled" not in record.image
        elif not labeler.output.get_mask_path(index).exists():
            totals["unlabeled_frames"] += 1

    for split, indices in listed_indices.items():
        path = run.directory / "annotations" / f"instances_{_UNSPLIT_SUBSET if split == UNSPLIT else split}.json"
        path.parent.mkdir(exist_ok=True)
        with write_atomically(path, fsync=True) as partial_path:
            write_coco_file(partial_path, partial(map, run.read_record, indices), labeler.category_ids)
    # The key must also hold for CVAT's export, which lists every frame. Only the user can state it for background.
    is_partial = dataset.is_partially_annotated
    if not totals["background_frames"]:
        is_partial = sum(map(len, listed_indices.values())) < len(dataset.samples)
    if is_partial and labeler.plan.writes_mask_files:  # the key would reject those that contain only background
        is_partial = None
    labeler.output.write_cameras()
    labeler.output.write_config(
        labeler.plan, is_aligned=not totals["assumed_alignments"], is_partially_annotated=is_partial
    )

    counts = {
        "frames": len(dataset.samples),
        "with_depth": sum(sample.depth is not None for sample in dataset.samples),
        "labeled_frames": len(uncertainties),
        "unlabeled_frames": totals["unlabeled_frames"],
        "background_frames": totals["background_frames"],
        "added": {key: totals[key] for key in ADDED_COUNT_KEYS},
    }
    _write_report(labeler, run, counts, uncertainties)
    return counts


def _write_report(
    labeler: FrameLabeler, run: LabelRun, counts: dict[str, Any], uncertainties: dict[int, float]
) -> None:
    """Write the page with the least certain frames. `uncertainties` are by sample index."""
    dataset = labeler.dataset
    preview_indices = heapq.nlargest(MAX_PREVIEW_COUNT, uncertainties, key=uncertainties.__getitem__)
    class_names = {category_id: name for name, category_id in labeler.category_ids.items()}
    written_dataset = Dataset(
        run.directory,
        dataset.layout,
        (),
        mask_classes=labeler.plan.masks.classes,
        box_classes=tuple(Category(*item) for item in class_names.items()),
        void=dataset.void,
        reads_instance_masks=True,
    )
    frames = _read_labeled_frames(written_dataset, labeler.output, run, preview_indices)
    write_labeling_report(run.directory / REPORT_FILE, counts, written_dataset, frames)


def _read_labeled_frames(
    dataset: Dataset, output: DatasetCopy, run: LabelRun, indices: Sequence[int]
) -> Iterator[LabeledFrame]:
    """Yield the frames at `indices`, as they were written."""
    class_names = {category.id: category.name for category in dataset.box_classes}
    for index in indices:
        record = run.read_record(index)
        image_path = str(output.get_image_path(index))
        mask_path = output.get_mask_path(index)
        boxes = CocoSource(
            image_path, image_path, None, msgspec.json.encode(record.annotations or []), class_names, False
        )
        sample = Sample(record.split, image_path, mask=str(mask_path) if mask_path.exists() else None, boxes=boxes)
        yield LabeledFrame(sample, record.uncertainty or 0, record.added_counts)

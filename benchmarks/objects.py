"""Measures which objects `indoor` reports on NYUv2: people, and duplicate detections.

It also counts the annotated objects that the suppression across classes would remove from the training splits of
NYUv2 and of any further datasets.
"""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
from inputs import open_split
from tables import format_percent, print_header, print_row
from torchvision.ops import box_iou

import depthfuse
from depthfuse.datasets.dataset import Dataset
from depthfuse.inference.duplicates import CROSS_CLASS_IOU
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.options.groups import ObjectOptions
from depthfuse.structures import BoxAnnotations, Detections

MIN_PERSON_FRACTION = 0.02  # of the frame
MIN_OVERLAP = 0.5  # the fraction of a reported person's pixels that are annotated as a person
MIN_IOU = 0.5
CONF_THRESHOLDS = (0.5, 0.3)


def compute_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the (N, M) IoU of (N, 4) and (M, 4) xyxy boxes."""
    return box_iou(torch.tensor(boxes1), torch.tensor(boxes2)).numpy()


def count_people(prediction: depthfuse.Prediction, is_person: np.ndarray) -> dict[str, int]:
    """Return one frame's contribution to the counts of frames. `is_person` is the annotated (H, W) mask."""
    overlaps = [is_person[prediction.pixels(item)].mean() for item in prediction.objects or []]
    if not is_person.any():
        return {"without_people": 1, "false": bool(overlaps)}
    if is_person.mean() > MIN_PERSON_FRACTION:
        return {"with_people": 1, "found": bool(max(overlaps, default=0) > MIN_OVERLAP)}
    return {}


def count_duplicates(detections: Detections, targets: BoxAnnotations) -> dict[str, int]:
    """Match each detection to the annotated box that it overlaps most, of any class, and count the results."""
    counts = {"detections": len(detections.scores), "annotated": len(targets.class_indices)}
    if not len(targets.class_indices):
        return counts
    iou = compute_iou(detections.boxes_xyxy, targets.boxes_xyxy)
    is_matched = iou.max(axis=1) >= MIN_IOU
    target_indices = iou.argmax(axis=1)[is_matched]
    has_true_class = detections.class_indices[is_matched] == targets.class_indices[target_indices]
    matched_count = len(set(target_indices))
    return counts | {
        "found": matched_count,
        "classified": len(set(target_indices[has_true_class])),
        "duplicates": len(target_indices) - matched_count,
    }


def print_reported_objects(model: depthfuse.Model, dataset: Dataset) -> None:
    """Print the tables of people and of duplicates."""
    assert model.mask_classes is not None
    person_index = model.mask_classes.index("person")
    person_postprocessor = Postprocessor.from_options(model.config, ObjectOptions(classes="person"))
    people_counts: Counter[str] = Counter()
    duplicate_counts: dict[float, Counter[str]] = defaultdict(Counter)
    for frame in map(dataset.read, dataset.samples):
        assert frame.boxes is not None
        result = model.run_inference(frame)
        prediction = model.build_prediction(frame, result, person_postprocessor)
        people_counts.update(count_people(prediction, frame.mask == person_index))
        detections = result.outputs["detect"]
        for conf in CONF_THRESHOLDS:
            postprocessor = Postprocessor.from_options(model.config, ObjectOptions(conf=conf))
            duplicate_counts[conf].update(count_duplicates(postprocessor.select_detections(detections), frame.boxes))

    print_header("Frames", "Count", "With a reported person", "%")
    for title, total_key, key in (
        ("People cover over 2%", "with_people", "found"),
        ("No people", "without_people", "false"),
    ):
        total = people_counts[total_key]
        print_row(title, total, int(people_counts[key]), format_percent(people_counts[key] / total))

    print_header("`--conf`", "Detections", "Duplicates, %", "Objects found, %", "With their class, %")
    for conf, counts in duplicate_counts.items():
        fractions = (
            counts["duplicates"] / counts["detections"],
            counts["found"] / counts["annotated"],
            counts["classified"] / counts["annotated"],
        )
        print_row(conf, counts["detections"], *map(format_percent, fractions))


def print_overlapping_annotations(data_directories: list[Path]) -> None:
    """Print how many pairs of annotated boxes with different classes exceed the threshold across classes."""
    print_header("Training split", "Objects", f"Pairs of different classes with an IoU above {CROSS_CLASS_IOU}")
    for directory in data_directories:
        dataset = open_split(directory, "train")
        object_count = 0
        pair_count = 0
        for frame in map(dataset.read, dataset.samples):
            if frame.boxes is None:
                continue
            classes = frame.boxes.class_indices
            iou = compute_iou(frame.boxes.boxes_xyxy, frame.boxes.boxes_xyxy)
            object_count += len(classes)
            pair_count += np.count_nonzero((iou > CROSS_CLASS_IOU) & (classes[:, None] < classes))
        print_row(directory.name, object_count, pair_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("datasets", type=Path, nargs="*", help="further datasets with annotated boxes")
    parser.add_argument("--split", default="test")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print_reported_objects(depthfuse.load("indoor", threads=options.threads), open_split(options.nyuv2, options.split))
    print_overlapping_annotations([options.nyuv2, *options.datasets])


if __name__ == "__main__":
    main()

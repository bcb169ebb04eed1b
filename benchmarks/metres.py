"""Measures the relative error of `distance_m`, and of common alternative methods, on NYUv2's test set.

An object's reference distance is the median depth of its annotated pixels.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
import torch
from inputs import open_test_split
from tables import print_header, print_row
from torchvision.ops import box_iou

import depthfuse
from depthfuse.inference.object_geometry import measure_object
from depthfuse.structures import Box, DepthMap, get_box_slices

MIN_IOU = 0.5


def compute_reference_distance_m(box: Box, depth_m: DepthMap, is_annotated: np.ndarray) -> float | None:
    """Return the median depth of the connected component of the (H, W) mask `is_annotated` that best matches `box`.

    The result is None unless that component's bounding box has an IoU of at least `MIN_IOU` with `box`.
    """
    _, component_labels, statistics, _ = cv2.connectedComponentsWithStats(is_annotated.view(np.uint8))
    top_left = statistics[1:, :2]  # label 0 is the background
    sizes = statistics[1:, 2:4]
    boxes_xyxy = np.hstack([top_left, top_left + sizes])
    ious = box_iou(torch.tensor([box]), torch.tensor(boxes_xyxy).float())[0].numpy()
    if ious.max(initial=0) < MIN_IOU:
        return None
    return float(np.median(depth_m[component_labels == 1 + ious.argmax()]))


def estimate_distances_m(
    detection: depthfuse.DetectedObject, depth_m: DepthMap, is_predicted: np.ndarray
) -> dict[str, float | np.floating | None]:
    """Return each method's distance, by label. `is_predicted` is the predicted (H, W) mask of the object's class."""
    box_slices = get_box_slices(detection.box)
    box_depth_m = depth_m[box_slices]
    height, width = box_depth_m.shape
    is_class = is_predicted[box_slices]
    class_depth_m = box_depth_m[is_class] if is_class.any() else box_depth_m
    return {
        "Center pixel of the box": box_depth_m[height // 2, width // 2],
        "Median of the box": np.median(box_depth_m),
        "depthfuse, box only": measure_object(detection.box, depth_m).distance_m,
        "Median of the class's pixels in the box": np.median(class_depth_m),
        "depthfuse, with the mask": detection.distance_m,
    }


def compute_relative_errors(model: depthfuse.Model, nyuv2_directory: Path) -> dict[str, list[float]]:
    """Return each method's error for every detection that matches an annotation. A missing distance counts as 1."""
    errors_by_method: dict[str, list] = defaultdict(list)
    dataset = open_test_split(nyuv2_directory)
    for frame in map(dataset.read, dataset.samples):
        assert frame.depth_m is not None
        assert frame.mask is not None
        prediction = model.predict(frame.rgb, frame.depth_m, depth_unit="m")
        assert prediction.mask is not None
        class_names = prediction.mask_classes or []
        for detection in prediction.objects or []:
            if detection.label not in class_names:
                continue
            class_index = class_names.index(detection.label)
            reference_m = compute_reference_distance_m(detection.box, frame.depth_m, frame.mask == class_index)
            if reference_m is None:
                continue
            distances_m = estimate_distances_m(detection, frame.depth_m, prediction.mask == class_index)
            for method, distance_m in distances_m.items():
                errors_by_method[method].append(abs((distance_m or 0) / reference_m - 1))
    return errors_by_method


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    errors_by_method = compute_relative_errors(depthfuse.load("indoor", threads=options.threads), options.nyuv2)
    object_count = max(map(len, errors_by_method.values()))
    print_header(f"{object_count} objects", "Error below 5%", "Error below 10%", "Error above 25%")
    for method, error_list in errors_by_method.items():
        errors = np.array(error_list)
        fractions = [np.mean(errors < 0.05), np.mean(errors < 0.1), np.mean(errors > 0.25)]
        print_row(method, *(f"{fraction:.1%}" for fraction in fractions))


if __name__ == "__main__":
    main()

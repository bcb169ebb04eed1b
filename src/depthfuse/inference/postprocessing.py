"""Selects the objects that a prediction reports: detections by score, overlap and class, and semantic regions."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.architecture import MIN_MASK_SCORE, Architecture
from depthfuse.config.model_config import ModelConfig
from depthfuse.errors import DepthfuseError
from depthfuse.inference.duplicates import CROSS_CLASS_IOU, SAME_CLASS_IOU, suppress_duplicates
from depthfuse.inference.object_measurement import create_objects
from depthfuse.inference.prediction import Prediction
from depthfuse.inference.region_objects import find_region_objects
from depthfuse.io.class_names import get_class_key
from depthfuse.io.extrinsics import Pose, read_pose
from depthfuse.options.choices import DEFAULT_CONF, ConfidenceThreshold, parse_list
from depthfuse.options.groups import ObjectOptions
from depthfuse.structures import IGNORE_INDEX, Bitmap, Category, DetectedObject, Detections, Frame


@dataclass(frozen=True)
class Postprocessor:
    """Applies `ObjectOptions`, which it has validated against one model, to that model's outputs."""

    box_classes: tuple[Category, ...]
    min_score: float
    selected_classes: frozenset[str] | None  # the names of the classes to report, or None for all
    to_robot: Pose | None
    model_nms_iou: float  # the default of --nms-iou
    nms_iou: float | None = None  # the IoU threshold within a class, or None for the model's default
    agnostic_iou: float | None = None  # the IoU threshold across classes, or None without --class-agnostic
    region_classes: tuple[Category, ...] = ()  # the selected classes that only the semantic mask has

    @classmethod
    def from_options(cls, config: ModelConfig, options: ObjectOptions | None = None) -> Self:
        """Return the postprocessor for `options`. Raise DepthfuseError if the model cannot satisfy them."""
        options = options or ObjectOptions()
        to_robot = None if options.to_robot is None else read_pose(options.to_robot)
        _validate_nms_options(options, config.architecture)
        agnostic_iou = None
        if options.class_agnostic:
            agnostic_iou = config.architecture.nms_iou if options.nms_iou is None else options.nms_iou
        selected_classes = None
        if options.classes is not None:
            selected_classes = _resolve_class_names(options.classes, config.architecture)
        return cls(
            config.architecture.box_classes,
            _resolve_min_score(options.conf, config),
            selected_classes,
            to_robot,
            config.architecture.nms_iou,
            options.nms_iou,
            agnostic_iou,
            _select_region_classes(selected_classes, config.architecture) if selected_classes else (),
        )

    @property
    def min_mask_score(self) -> float:
        """The lowest score for which the graph must compute an instance mask.

        All masks below DEFAULT_CONF compete for pixels, so that a mask does not depend on --conf.
        """
        return DEFAULT_CONF if self.min_score >= DEFAULT_CONF else MIN_MASK_SCORE

    @property
    def object_classes(self) -> tuple[Category, ...]:
        """The classes that an object's `class_index` refers to. A region class may have the id of a box class."""
        return self.box_classes + self.region_classes

    @property
    def selected_box_classes(self) -> list[str]:
        """The names of the classes whose objects are reported."""
        return [category.name for category in self.object_classes if self._is_selected(category.name)]

    def process_prediction(
        self,
        prediction: Prediction,
        detections: Detections | None,
        frame: Frame,
        mask_confidence: NDArray[np.float32] | None = None,
    ) -> Prediction:
        """Return `prediction` with its objects, and with unselected classes removed from its mask.

        `mask_confidence` is the (h, w) probability of the mask's class. It scores regions, and weights distances.
        """
        if detections is not None:
            # --conf 0 gives the detector's complete list, on which AP is defined.
            min_score = min(self.min_score, DEFAULT_CONF)
            detections = self._suppress_duplicates(detections, min_score, use_default_limits=min_score > 0)
        if self.region_classes:
            prediction = replace(prediction, box_classes=[category.name for category in self.object_classes])
            detections = self._add_region_objects(detections, prediction, frame, mask_confidence)
        if detections is not None:
            objects = self._create_reported_objects(detections, prediction, frame, mask_confidence)
            prediction = replace(prediction, objects=objects)
        if self.selected_classes is not None and prediction.mask is not None and prediction.mask_classes:
            lookup_table = [
                index if self._is_selected(name) else IGNORE_INDEX for index, name in enumerate(prediction.mask_classes)
            ]
            prediction = replace(prediction, mask=np.array(lookup_table, prediction.mask.dtype).take(prediction.mask))
        return prediction

    def select_detections(self, detections: Detections) -> Detections:
        """Return the detections that reach `min_score`, are not duplicates, and have a selected class."""
        detections = self._suppress_duplicates(detections, self.min_score, use_default_limits=True)
        return _filter_detections(detections, self._find_reported(detections))

    def _is_selected(self, class_name: str) -> bool:
        return self.selected_classes is None or class_name in self.selected_classes

    def _find_reported(self, detections: Detections) -> NDArray[np.bool_]:
        """Return whether each detection reaches `min_score` and has a selected class."""
        is_selected = np.array([self._is_selected(category.name) for category in self.object_classes], bool)
        return is_selected[detections.class_indices] & (detections.scores >= self.min_score)

    def _suppress_duplicates(self, detections: Detections, min_score: float, *, use_default_limits: bool) -> Detections:
        """Return the detections that reach `min_score` and are not duplicates.

        Unselected classes take part, so that their objects are not reported under their second-best class.
        """
        # The graph has compared instance masks, which separate objects better than boxes do.
        has_limits = use_default_limits and detections.masks is None
        same_class_iou, any_class_iou = (SAME_CLASS_IOU, CROSS_CLASS_IOU) if has_limits else (1, 1)
        if self.nms_iou is not None:
            # A lower threshold is applied here too, because that of an exported graph is fixed.
            same_class_iou = self.nms_iou if self.nms_iou < self.model_nms_iou else max(same_class_iou, self.nms_iou)
            any_class_iou = max(any_class_iou, self.nms_iou)
        if self.agnostic_iou is not None:
            any_class_iou = self.agnostic_iou
        detections = _filter_detections(detections, detections.scores >= min_score)
        return suppress_duplicates(detections, same_class_iou, any_class_iou)

    def _create_reported_objects(
        self, detections: Detections, prediction: Prediction, frame: Frame, mask_confidence: NDArray[np.float32] | None
    ) -> list[DetectedObject]:
        """Return the objects of the reported `detections`.

        Overlapping detections compete for pixels. All those that the default options report take part, so that
        --classes and --conf do not change an object's mask and meters.
        """
        detections = _filter_detections(
            detections, self._find_reported(detections) | (detections.scores >= DEFAULT_CONF)
        )
        objects = create_objects(detections, self.object_classes, prediction, frame, self.to_robot, mask_confidence)
        return list(compress(objects, self._find_reported(detections)))

    def _add_region_objects(
        self,
        detections: Detections | None,
        prediction: Prediction,
        frame: Frame,
        mask_confidence: NDArray[np.float32] | None,
    ) -> Detections:
        """Return `detections` and the objects of `region_classes`, sorted by score."""
        assert prediction.mask is not None
        assert prediction.mask_classes is not None
        parts = [] if detections is None else [detections]
        instance_masks: Iterable[Bitmap | None] = ()
        if detections is not None:  # an instance with a lower score must not change a region
            instance_masks = _filter_detections(detections, detections.scores >= DEFAULT_CONF).masks or ()
        # A depth limit must not change how a region is split.
        depth_m = frame.sensor_depth_m if prediction.depth is frame.depth_m else prediction.depth
        is_measured = prediction.depth_source == "measured"
        for class_index, category in enumerate(self.region_classes, len(self.box_classes)):
            is_class = prediction.mask == prediction.mask_classes.index(category.name)
            for mask in filter(None, instance_masks):
                is_class[mask.window] &= ~mask.pixels
            regions = find_region_objects(is_class, class_index, depth_m, mask_confidence, is_measured=is_measured)
            parts.append(regions)
        return Detections.merge(parts)


def _filter_detections(detections: Detections, is_selected: NDArray[np.bool_]) -> Detections:
    return detections.select(np.flatnonzero(is_selected).tolist())


def _select_region_classes(selected_classes: frozenset[str], architecture: Architecture) -> tuple[Category, ...]:
    """Return the selected mask classes that the detector does not have, under any spelling."""
    box_keys = {get_class_key(category.name) for category in architecture.box_classes}
    return tuple(
        category
        for category in architecture.mask_classes
        if category.name in selected_classes and get_class_key(category.name) not in box_keys
    )


def _validate_nms_options(options: ObjectOptions, architecture: Architecture) -> None:
    """Raise DepthfuseError if --nms-iou is out of range, or if the model has no boxes for the NMS options."""
    if options.nms_iou is not None and not 0 <= options.nms_iou <= 1:
        raise DepthfuseError(f"--nms-iou {options.nms_iou} is out of range. Give an IoU from 0 to 1.")
    if not architecture.box_classes and (options.nms_iou is not None or options.class_agnostic):
        raise DepthfuseError(
            "This model has no detector, whose duplicates --nms-iou and --class-agnostic remove. Omit them."
        )


def _resolve_min_score(conf: ConfidenceThreshold, config: ModelConfig) -> float:
    """Return the value of --conf as a number. "auto" is the threshold that validation suggested."""
    if conf == "auto":
        if config.suggested_conf is None and config.architecture.box_classes:
            raise DepthfuseError(
                "--conf auto is unavailable, because this model was not evaluated on held-out frames. "
                "`depthfuse eval` suggests a threshold from your labeled frames."
            )
        return DEFAULT_CONF if config.suggested_conf is None else config.suggested_conf
    if isinstance(conf, str) or not 0 <= conf <= 1:
        raise DepthfuseError(f"--conf {conf} is invalid. Give a score from 0 to 1, or auto.")
    return conf


def _resolve_class_names(classes: str | Iterable[str], architecture: Architecture) -> frozenset[str]:
    """Return the model's spelling of the names in --classes, which match regardless of case and separators."""
    categories = (*architecture.box_classes, *architecture.mask_classes)
    key_by_name = {category.name: get_class_key(category.name) for category in categories}
    # An exact name is not split, because it may contain a comma.
    requested_names = [classes] if isinstance(classes, str) and classes in key_by_name else parse_list(classes)
    # An empty list is reported as an unknown, empty name.
    for name in requested_names or [""]:
        if get_class_key(name) not in key_by_name.values():
            raise DepthfuseError(f"--classes: the model has no class {name!r}. Choose from: {', '.join(key_by_name)}.")
    requested_keys = {get_class_key(name) for name in requested_names}
    return frozenset(name for name, key in key_by_name.items() if key in requested_keys)

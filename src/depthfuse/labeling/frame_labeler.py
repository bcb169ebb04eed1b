"""Labels one frame, and writes its files."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from depthfuse.datasets.annotations.base import IGNORE_VALUE, ImageAnnotations
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.provenance import is_model_labelled_mask
from depthfuse.datasets.validation.statistics import sample_evenly
from depthfuse.inference.depth_unit_check import SAMPLE_FRAME_COUNT
from depthfuse.inference.depth_validation import UnitValidator
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.prediction import Prediction
from depthfuse.inference.predictor import Model
from depthfuse.io.images import read_image
from depthfuse.io.orientation import ImageOrientation
from depthfuse.labeling.box_segmenter import BoxSegmenter
from depthfuse.labeling.coco_records import FrameRecord, LabeledObject, assign_category_ids, encode_object, read_objects
from depthfuse.labeling.dataset_copy import DatasetCopy
from depthfuse.labeling.label_plan import LabelPlan
from depthfuse.labeling.proposals import refine_objects
from depthfuse.labeling.uncertainty import compute_uncertainty
from depthfuse.structures import Frame, Mask

ADDED_COUNT_KEYS = ("objects", "instance_masks", "semantic_masks", "boxes_without_mask", "frames_without_objects")


@dataclass(frozen=True)
class FrameLabeler:
    """Applies `plan` to the frames of `dataset`. A model or a segmenter that no frame needs is None."""

    dataset: Dataset
    plan: LabelPlan
    output: DatasetCopy
    model: Model | None
    postprocessor: Postprocessor | None
    segmenter: BoxSegmenter | None

    def label_frame(self, index: int) -> FrameRecord:
        """Write the files of the sample at `index`, and return its record."""
        sample = self.dataset.samples[index]
        frame = self._read_inputs(sample)
        image = read_image(sample.rgb, allow_gray16=True, preview=True, related_paths=self.dataset.image_sample)
        orientation = ImageOrientation.from_image(image, frame.name)
        height, width = orientation.shape
        entry = {"id": index + 1, "file_name": self.output.get_image_name(index), "width": width, "height": height}
        is_alignment_assumed = frame.depth_m is not None and frame.is_alignment_assumed
        record = FrameRecord(sample.split, entry, None, is_alignment_assumed, None, dict.fromkeys(ADDED_COUNT_KEYS, 0))

        prediction = None
        if self.plan.needs_proposal(sample):
            prediction, record.uncertainty = self._predict_frame(frame)
        annotations = None if sample.boxes is None else sample.boxes.read()
        objects = None
        if annotations is not None:
            objects = self._complete_objects(sample, frame, orientation, annotations, record)
        elif prediction is not None and self.plan.needs_objects(sample):
            objects = self._propose_objects(frame, prediction, record)
        if objects is not None:
            record.annotations = [
                encode_object(item, index + 1, self.category_ids[item.class_name], orientation.shape)
                for item in objects
            ]
            if annotations is None or annotations.is_model_labelled:
                entry["model_labelled"] = True

        self.output.write_inputs(index, frame)
        if prediction is not None and prediction.mask is not None and self.plan.needs_semantic_mask(sample):
            self.output.write_mask(index, self._convert_mask(prediction.mask), is_model_labelled=True)
            record.added_counts["semantic_masks"] = 1
        elif self.plan.writes_mask_files:
            is_rasterized = sample.mask is sample.boxes
            is_marked = sample.has_model_annotations if is_rasterized else is_model_labelled_mask(sample.mask)
            if (mask := self.dataset.read_mask(sample, orientation, annotations)) is not None:
                self.output.write_mask(index, mask, is_model_labelled=is_marked)
        return record

    @cached_property
    def category_ids(self) -> dict[str, int]:
        """Each object class's id in the COCO files."""
        return assign_category_ids(self.plan.objects.classes)

    def _read_inputs(self, sample: Sample) -> Frame:
        return self.dataset.read(replace(sample, mask=None, boxes=None))

    @cached_property
    def _unit_validator(self) -> UnitValidator:
        assert self.model is not None
        samples = sample_evenly([sample for sample in self.dataset.samples if sample.depth], SAMPLE_FRAME_COUNT)
        return self.model.create_unit_validator(lambda: map(self._read_inputs, samples))

    def _predict_frame(self, frame: Frame) -> tuple[Prediction, float] | tuple[None, None]:
        """Return the model's prediction and its uncertainty, or None for both if the frame has no usable input."""
        assert self.model is not None
        assert self.postprocessor is not None
        result = self.model.run_inference(
            frame, unit_validator=self._unit_validator, nms_iou=self.postprocessor.nms_iou
        )
        if not result.has_usable_input:  # its empty prediction would be learned as background
            return None, None
        return self.model.build_prediction(frame, result, self.postprocessor), compute_uncertainty(result)

    def _complete_objects(
        self,
        sample: Sample,
        frame: Frame,
        orientation: ImageOrientation,
        annotations: ImageAnnotations,
        record: FrameRecord,
    ) -> list[LabeledObject]:
        """Return the annotated objects, with a mask for each that has only a box. This updates `record`."""
        pairs = read_objects(self.dataset, sample, orientation, annotations)
        objects = [item for _, item in pairs]
        indices = [index for index, (annotation, _) in enumerate(pairs) if self.plan.needs_outline(annotation)]
        if self.segmenter is None or not indices:
            return objects
        results = self.segmenter.segment_boxes(frame, np.array([objects[index].box for index in indices], np.float32))
        for index, result in zip(indices, results, strict=True):
            item = objects[index]
            if result is not None and item.model_labelled == "object":  # its score is the detector's
                objects[index] = replace(item, mask=result.mask)
            elif result is not None:
                objects[index] = replace(item, mask=result.mask, model_labelled="mask", score=result.score)
            record.added_counts["boxes_without_mask" if result is None else "instance_masks"] += 1
        uncertainty = 1 - min(0 if result is None else float(result.score) for result in results)
        record.uncertainty = max(uncertainty, record.uncertainty or 0)
        return objects

    def _propose_objects(self, frame: Frame, prediction: Prediction, record: FrameRecord) -> list[LabeledObject]:
        """Return the predicted objects whose classes the labeled dataset has. This updates `record`."""
        objects = []
        for item in prediction.objects or ():
            if category := self.plan.objects.by_model_index[item.class_index]:
                mask = item.mask if item.has_instance_mask and self.plan.adds_outlines else None
                box = item.box if mask is None else mask.box  # in COCO, a box bounds its mask; a predicted one may not
                objects.append(LabeledObject(category.name, box, mask, model_labelled="object", score=item.score))
        if self.segmenter is not None:
            objects, min_mask_score = refine_objects(self.segmenter, frame, objects)
            record.uncertainty = max(1 - min_mask_score, record.uncertainty or 0)
        record.added_counts["objects"] = len(objects)
        record.added_counts["frames_without_objects"] = int(not objects)
        return objects

    def _convert_mask(self, class_indices: Mask) -> Mask:
        """Return a model's mask as the dataset's class ids. Other classes, and IGNORE_INDEX, become void."""
        void = IGNORE_VALUE if self.dataset.void is None else self.dataset.void
        class_ids = [category.id if category else void for category in self.plan.masks.by_model_index]
        return np.array([*class_ids, void], np.uint16).take(class_indices)

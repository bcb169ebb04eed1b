"""Decides which labels each frame gets, and which classes the labeled dataset has."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from depthfuse.datasets.annotations.base import IGNORE_VALUE, Annotation, is_background
from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.void_classes import is_void_name
from depthfuse.errors import DepthfuseError
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.io.class_names import get_class_key
from depthfuse.options.choices import Task
from depthfuse.progress import log
from depthfuse.structures import Category

_MAX_LISTED_NAMES = 10


@dataclass(frozen=True)
class ClassMapping:
    """The classes of one task in the labeled dataset, and which of them each class of the model is."""

    classes: tuple[Category, ...]
    by_model_index: tuple[Category | None, ...] = ()  # None for a class that is not proposed

    @property
    def is_proposed(self) -> bool:
        """Whether the model proposes labels for this task."""
        return any(self.by_model_index)


@dataclass(frozen=True)
class LabelPlan:
    """What `label` adds to a dataset."""

    objects: ClassMapping
    masks: ClassMapping
    adds_outlines: bool
    uses_segmenter: bool  # otherwise, only the model's own masks become outlines
    writes_mask_files: bool  # otherwise, a semantic mask is rasterized from the objects' outlines

    def needs_objects(self, sample: Sample) -> bool:
        """Return whether the model proposes the objects of `sample`."""
        return self.objects.is_proposed and sample.boxes is None

    def needs_semantic_mask(self, sample: Sample) -> bool:
        """Return whether the model proposes the semantic mask of `sample`."""
        return self.masks.is_proposed and sample.mask is None

    def needs_proposal(self, sample: Sample) -> bool:
        """Return whether the model runs on `sample`."""
        return self.needs_objects(sample) or self.needs_semantic_mask(sample)

    def needs_outline(self, annotation: Annotation) -> bool:
        """Return whether `annotation` is an object with only a box, which the segmenter outlines."""
        is_object = annotation.box is not None and not annotation.is_crowd and not is_void_name(annotation.class_name)
        return self.uses_segmenter and is_object and not annotation.segmentation

    def needs_outlines(self, sample: Sample) -> bool:
        """Return whether the segmenter outlines any annotated box of `sample`."""
        return sample.boxes is not None and any(map(self.needs_outline, sample.boxes.read().annotations))


def plan_labels(
    dataset: Dataset,
    tasks: Collection[Task],
    postprocessor: Postprocessor | None,
    mask_classes: Sequence[Category],
    *,
    has_segmenter: bool,
) -> LabelPlan:
    """Return the plan for a model with `postprocessor` and `mask_classes`, or for no model.

    Without `tasks`, a dataset that has labels gets only the kinds that it has, if the model predicts any of them.
    """
    has_mask_files = any(sample.mask and sample.mask is not sample.boxes for sample in dataset.samples)
    objects = ClassMapping(dataset.box_classes)
    masks = ClassMapping(dataset.mask_classes or ())
    adds_outlines = not tasks or "instance" in tasks
    uses_segmenter = adds_outlines and has_segmenter
    if postprocessor is None:
        return LabelPlan(objects, masks, adds_outlines, uses_segmenter, has_mask_files)

    selected_names = postprocessor.selected_classes
    object_names = set(postprocessor.selected_box_classes)
    mask_names = {item.name for item in mask_classes if selected_names is None or item.name in selected_names}
    proposes_objects = bool(object_names) and (not tasks or "detect" in tasks or "instance" in tasks)
    proposes_masks = bool(mask_names) and (not tasks or "segment" in tasks)
    if proposes_objects and proposes_masks and not tasks:
        if has_mask_files:
            proposes_objects = bool(dataset.box_classes)
        else:  # mask files would replace the masks that the outlines define, and CVAT would not correct them
            proposes_masks = not dataset.box_classes and not all(map(is_background, mask_names - object_names))
    if not (proposes_objects or proposes_masks):
        raise DepthfuseError("--model predicts no objects or masks for these tasks. Give another model or --task.")
    if proposes_objects:
        objects = _map_classes(objects.classes, postprocessor.object_classes, selected_names, dataset.merged_names)
    if proposes_masks:
        reserved_ids = (dataset.void, IGNORE_VALUE)
        masks = _map_classes(masks.classes, mask_classes, selected_names, dataset.merged_names, reserved_ids)
    return LabelPlan(objects, masks, adds_outlines, uses_segmenter, has_mask_files or proposes_masks)


def _map_classes(
    data_classes: Sequence[Category],
    model_classes: Sequence[Category],
    selected_names: Collection[str] | None,
    merged_names: Mapping[str, str],
    reserved_ids: Collection[int | None] = (),
) -> ClassMapping:
    """Match the model's classes to the dataset's by name.

    A class that the dataset lacks is added only if it has no classes, or if `selected_names` or `merged_names` has it.
    The frames that humans have labeled would otherwise teach that class as background.
    """
    class_by_key = {get_class_key(category.name): category for category in data_classes}
    class_by_name = {category.name: category for category in data_classes}
    classes = list(data_classes)
    used_ids = {*reserved_ids, *(category.id for category in classes)}
    unused_ids = (class_id for class_id in count(1) if class_id not in used_ids)
    accepts_any_class = selected_names is not None or not data_classes
    matches = []
    for category in model_classes:
        match = class_by_name.get(category.name) or class_by_key.get(get_class_key(category.name))
        if selected_names is not None and category.name not in selected_names:
            match = None
        elif match is None and (accepts_any_class or category.name in merged_names.values()):
            match = Category(next(unused_ids) if category.id in used_ids else category.id, category.name)
            used_ids.add(match.id)
            classes.append(match)
        matches.append(match)
    _report_unmatched_classes(data_classes, model_classes, matches, merged_names)
    return ClassMapping(tuple(classes), tuple(matches))


def _report_unmatched_classes(
    data_classes: Sequence[Category],
    model_classes: Sequence[Category],
    matches: Sequence[Category | None],
    merged_names: Mapping[str, str],
) -> None:
    """Raise DepthfuseError if no class is proposed, and warn about the dataset's classes that are not."""
    data_names = [item.name for item in data_classes if not (is_background(item.name) or is_void_name(item.name))]
    proposed_names = {match.name for match in matches if match and not is_background(match.name)}
    if data_names and not proposed_names:
        raise DepthfuseError(
            f"--model has none of the dataset's classes ({_format_names(data_names)}). Train a model on the labeled "
            f"frames, or add some of this one's with --classes: {_format_names([item.name for item in model_classes])}."
        )
    if missing_names := [name for name in data_names if proposed_names.isdisjoint((name, merged_names.get(name)))]:
        log.warning("Warning: The proposals lack these classes of the dataset: %s.", _format_names(missing_names))


def _format_names(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MAX_LISTED_NAMES], "..."] if len(names) > _MAX_LISTED_NAMES else names)

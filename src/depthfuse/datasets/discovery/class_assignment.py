"""Step 7 of discovery: read the annotations, and determine the dataset's box classes and mask classes."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from depthfuse.datasets.annotations.voc import VOC_CLASS_NAMES, VocSource
from depthfuse.datasets.class_lists import AnnotatedClasses, build_class_list, build_mask_classes
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample, mark_outlined_splits
from depthfuse.datasets.diagnostics import Diagnostics, format_count
from depthfuse.datasets.discovery.class_list_resolver import ClassListResolver
from depthfuse.datasets.discovery.file_matches import DatasetMatches
from depthfuse.datasets.partial_annotations import report_images_without_objects


@dataclass(frozen=True)
class _AnnotationScan:
    """The result of reading the annotations of the splits in use."""

    classes: AnnotatedClasses
    unreadable_indices: set[int]  # into the dataset's samples
    outlined_splits: set[str]  # those in which an object has an outline
    # The samples that are listed without a shape. Those in which a model has found nothing are omitted.
    empty_indices: set[int] = field(default_factory=set)
    model_labelled_indices: set[int] = field(default_factory=set)


def assign_classes(
    dataset: Dataset,
    matches: DatasetMatches,
    class_lists: ClassListResolver,
    config_file: DatasetConfigFile,
    options: DatasetReadOptions,
    diagnostics: Diagnostics,
) -> Dataset:
    """Return `dataset` with its classes. If it has no mask files, the annotations' segmentations become its masks."""
    mask_list = None
    if matches.masks:
        with diagnostics.capture_errors():
            mask_list = class_lists.resolve_for_masks()
    box_list = class_lists.resolve_for_class_names() if matches.annotations else None

    scan = _scan_annotations(dataset, options, diagnostics)
    if _is_official_voc(dataset, scan) and mask_list is None:
        mask_list = box_list = build_class_list(enumerate(VOC_CLASS_NAMES), dataset.root)
    scan.classes.assign_ids(config_file.config.class_ids or {})
    box_classes = scan.classes.build_box_classes(box_list.categories if box_list else ())
    dataset = replace(dataset, box_classes=box_classes)
    uses_segmentations = bool(scan.classes.segmented_names) and not matches.masks

    _report_case_variants(dataset, scan, diagnostics)
    if uses_segmentations and options.includes_task("segment"):
        _report_unsegmented_classes(dataset, scan, diagnostics)
    _report_empty_annotations(dataset, scan, options, diagnostics)
    if options.is_label_source and (image_count := scan.classes.unread_field_count):
        problem = f"has keypoints or custom attributes in {format_count(image_count, 'image')}."
        diagnostics.add_warning(dataset.root, problem, "They are not copied, so keep this dataset if you need them.")
    class_lists.report_shifted_ids(box_classes, diagnostics)

    dropped_indices = scan.unreadable_indices
    if not options.is_legacy_run:
        used_samples = [sample for sample in dataset.samples if _is_in_use(sample, options)]
        empty_samples = [dataset.samples[index] for index in scan.empty_indices]
        report_images_without_objects(used_samples, empty_samples, config_file, options, diagnostics)
        if config_file.config.partially_annotated:
            dropped_indices = dropped_indices | scan.empty_indices
    samples = _update_samples(dataset, scan, dropped_indices, uses_segmentations)
    dataset = dataset.with_samples(mark_outlined_splits(samples, scan.outlined_splits))
    if uses_segmentations:
        return replace(dataset, mask_classes=build_mask_classes(box_classes, scan.classes.segmented_names))
    if mask_list is not None:
        return replace(dataset, mask_classes=mask_list.categories, mask_colors=mask_list.colors)
    return dataset


def _scan_annotations(dataset: Dataset, options: DatasetReadOptions, diagnostics: Diagnostics) -> _AnnotationScan:
    """Read the annotations, those of the train split first, because a class keeps the first id that it appears with."""
    scan = _AnnotationScan(AnnotatedClasses(), set(), set())
    for index, sample in sorted(enumerate(dataset.samples), key=lambda item: item[1].split != "train"):
        if sample.boxes is None or not _is_in_use(sample, options):
            continue
        annotations = None
        with diagnostics.capture_errors(sample.split):
            annotations = sample.boxes.read()
        if annotations is None:
            scan.unreadable_indices.add(index)
            continue
        scan.classes.add(annotations)
        if annotations.has_model_labels:
            scan.model_labelled_indices.add(index)
        elif not annotations.annotations:
            scan.empty_indices.add(index)
        if sample.split not in scan.outlined_splits and annotations.has_outlines:
            scan.outlined_splits.add(sample.split)
    return scan


def _is_in_use(sample: Sample, options: DatasetReadOptions) -> bool:
    return options.splits is None or sample.split == UNSPLIT or sample.split in options.splits


def _update_samples(
    dataset: Dataset, scan: _AnnotationScan, dropped_indices: set[int], uses_segmentations: bool
) -> list[Sample]:
    """Return the samples, without annotations at `dropped_indices`. With `uses_segmentations`, they are masks too."""
    samples = list(dataset.samples)
    for index, sample in enumerate(dataset.samples):
        is_model_labelled = index in scan.model_labelled_indices
        if index in dropped_indices:
            samples[index] = replace(sample, boxes=None)
        elif uses_segmentations or is_model_labelled:
            mask = sample.boxes if uses_segmentations else sample.mask
            samples[index] = replace(sample, mask=mask, has_model_annotations=is_model_labelled)
    return samples


def _is_official_voc(dataset: Dataset, scan: _AnnotationScan) -> bool:
    """Return whether this is the PASCAL VOC dataset, which has fixed class ids but no class list."""
    for index, sample in enumerate(dataset.samples):
        if isinstance(sample.boxes, VocSource) and index not in scan.unreadable_indices:
            return sample.boxes.is_official() and scan.classes.id_by_name.keys() <= set(VOC_CLASS_NAMES)

    # A run without detection matches no XML files, so the one that belongs to the first mask is examined.
    mask_path = next((Path(sample.mask) for sample in dataset.samples if isinstance(sample.mask, str)), None)
    if mask_path is None or not mask_path.parent.name:
        return False
    xml_path = mask_path.parent.with_name("Annotations") / f"{mask_path.stem}.xml"
    return xml_path.is_file() and VocSource(str(xml_path)).is_official()


def _report_case_variants(dataset: Dataset, scan: _AnnotationScan, diagnostics: Diagnostics) -> None:
    """Warn about class names that differ only in case."""
    first_spellings: dict[str, str] = {}
    for name in scan.classes.id_by_name:
        first_spelling = first_spellings.setdefault(name.casefold(), name)
        if first_spelling != name:
            problem = f"has both the classes {first_spelling} and {name}."
            diagnostics.add_warning(dataset.root, problem, "If they are the same class, use one spelling.")


def _report_unsegmented_classes(dataset: Dataset, scan: _AnnotationScan, diagnostics: Diagnostics) -> None:
    """Warn about classes that have boxes but no segmentation."""
    names = sorted(scan.classes.id_by_name.keys() - scan.classes.segmented_names)
    if names:
        problem = f"has only boxes, and no segmentations, for these classes: {', '.join(names)}."
        fix = "They are detected but not segmented: the pixels in their boxes are ignored in the masks."
        diagnostics.add_warning(dataset.root, problem, fix)


def _report_empty_annotations(
    dataset: Dataset, scan: _AnnotationScan, options: DatasetReadOptions, diagnostics: Diagnostics
) -> None:
    """Report a dataset in which no annotated image has an object, and annotations without an area."""
    classes = scan.classes
    has_no_objects = classes.image_count > 0 and not dataset.box_classes and not scan.unreadable_indices
    if has_no_objects and not options.tasks:
        source = next(sample.boxes for sample in dataset.samples if sample.boxes)
        problem = "contains no objects, nor does any other annotation file."
        diagnostics.add_error(source, problem, "Export the annotations again.")

    if classes.zero_area_count:
        problem = f"has {classes.zero_area_count} points and lines."
        diagnostics.add_warning(dataset.root, problem, "They have no area, and are dropped.")

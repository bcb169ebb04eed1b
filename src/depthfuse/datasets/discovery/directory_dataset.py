"""The entry point of discovery, which runs the steps that the package's docstring lists and builds the samples."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions
from depthfuse.datasets.dataset import UNSPLIT, Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.class_assignment import assign_classes
from depthfuse.datasets.discovery.class_list_resolver import ClassListResolver
from depthfuse.datasets.discovery.config_settings import ConfigSettings
from depthfuse.datasets.discovery.config_suggestions import format_config_choices, list_patterns
from depthfuse.datasets.discovery.exported_copies import merge_exported_copies
from depthfuse.datasets.discovery.file_classifier import build_file_index
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileIndex
from depthfuse.datasets.discovery.file_matcher import FileMatcher
from depthfuse.datasets.discovery.file_matches import DatasetMatches, Matches
from depthfuse.datasets.discovery.image_index import ImageIndex
from depthfuse.datasets.discovery.instance_files import attach_instance_files
from depthfuse.datasets.discovery.object_masks import exclude_object_masks
from depthfuse.datasets.discovery.path_parser import PathParser, collect_ancestors, list_prefixes
from depthfuse.datasets.discovery.split_lists import SplitListReader
from depthfuse.datasets.discovery.unused_files import (
    report_ambiguous_files,
    report_disparity_without_unit,
    report_unsupported_files,
)
from depthfuse.errors import FileError
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.dataset_files import COCO_IMAGES_FILE, COCO_RESULTS_FILE
from depthfuse.io.directory_scan import Directory, PathParts
from depthfuse.io.name_patterns import DEPTH_PATTERN
from depthfuse.io.unsupported_files import describe_unsupported_content


def open_directory_dataset(
    directories: list[Directory],
    config_file: DatasetConfigFile,
    options: DatasetReadOptions,
    diagnostics: Diagnostics,
    externally_used_images: Collection[object] = (),
) -> Dataset:
    """Return the dataset in `directories`, the first of which is the root.

    `externally_used_images` are paths that the caller adds itself, so they cause no warning if they are in no split.
    """
    root = Path(directories[0].path)
    parser = PathParser(directories, options.splits or options.extra_split_names)
    file_index = build_file_index(directories, parser, config_file)
    if config_file.config.annotations is None:
        _reject_predict_output(directories, has_images=bool(file_index.groups["images"]))
    if not file_index.groups["images"]:
        raise _create_no_images_error(directories, file_index, config_file)

    images = ImageIndex(file_index.groups["images"], file_index.ambiguous_groups["images"])
    settings = ConfigSettings(file_index, config_file)
    settings.report_unused_keys(diagnostics)
    class_lists = ClassListResolver(file_index, config_file, settings.resolve_mask_names_file())
    _require_one_source_of_objects(file_index, config_file)
    required_keys = _list_required_keys(file_index, options)
    matcher = FileMatcher(root, images, config_file, settings, class_lists, diagnostics)
    matches = _match_required_files(matcher, file_index, required_keys, options)
    merge_exported_copies(images, matches, diagnostics)

    report_unsupported_files(file_index, config_file, required_keys, diagnostics)
    report_ambiguous_files(file_index, images, config_file, required_keys, diagnostics)
    depth_format = settings.resolve_depth_format([match.source for match, *_ in matches.depth.values()])
    if options.depth_format.unit is None and depth_format.unit is None:
        report_disparity_without_unit(matches.depth, diagnostics)

    split_reader = SplitListReader(images, config_file, options, diagnostics)
    listed_splits = split_reader.read_splits(directories, file_index.split_lists)
    has_explicit_camera = options.camera is not None or config_file.config.camera is not None
    cameras = {} if has_explicit_camera else _read_calibrations(file_index, diagnostics)
    samples = list(_build_samples(images, matches, listed_splits, cameras))
    if listed_splits and all(sample.split == "train" for sample in samples):
        # A single train.txt only selects the images. CVAT writes one for a task without subsets.
        samples = [replace(sample, split=UNSPLIT) for sample in samples]
    elif any(sample.split != UNSPLIT for sample in samples):
        if options.is_label_source and not matches.instances:
            samples = list(map(_assign_unannotated_to_train, samples))
        samples = _drop_samples_without_split(samples, externally_used_images, diagnostics)

    dataset = Dataset(root, _describe_layout(matches), tuple(samples), depth_format=depth_format)
    if matches.masks:
        dataset = replace(dataset, mask_id_by_value=settings.resolve_label_mapping())
    dataset = assign_classes(dataset, matches, class_lists, config_file, options, diagnostics)
    if not matches.instances:
        return dataset
    index_by_path: dict[object, int] = {path: index for index, path in enumerate(images.paths)}
    paths = [_select_source(matches.instances, index_by_path[sample.rgb], sample.split) for sample in samples]
    class_list = None if matches.masks else class_lists.resolve_for_instances()
    listed_classes = class_list.categories if class_list else dataset.mask_classes or ()
    return attach_instance_files(dataset, paths, listed_classes, config_file, options, diagnostics)


def _reject_predict_output(directories: list[Directory], *, has_images: bool) -> None:
    """Raise FileError for COCO results that cannot be read as the annotations of the dataset's images."""
    for directory in directories:
        names = directory.file_names
        if COCO_RESULTS_FILE not in names:
            continue
        has_other_outputs = any(name.endswith(("_overlay.jpg", "_mask.png")) for name in names)
        if has_other_outputs or not has_images or COCO_IMAGES_FILE not in names:
            fix = (
                "`depthfuse label IMAGES --model MODEL` writes a model's predictions as a dataset. Or move that output "
                f"out of the dataset, and put only {COCO_RESULTS_FILE} and {COCO_IMAGES_FILE} beside the images."
            )
            raise FileError(directory.get_file_path(COCO_RESULTS_FILE), "is an output of `predict`.", fix)


def _create_no_images_error(
    directories: list[Directory], file_index: FileIndex, config_file: DatasetConfigFile
) -> FileError:
    """Return the error for a dataset without color images. It names unsupported or ambiguous files, if any."""
    if unsupported_paths := file_index.unsupported_paths["images"]:
        return FileError(unsupported_paths[0], "is in an unsupported format.", "Save the images as JPEG or PNG.")
    root = directories[0].path
    fix = "Put them in images/, or in images/train and images/val."
    if patterns := list_patterns(group for groups in file_index.ambiguous_groups.values() for group in groups):
        fix = format_config_choices(config_file, "images", [[pattern] for pattern in patterns])
    elif description := describe_unsupported_content(
        ["/".join((*directory.parts, name)) for directory in directories for name in directory.file_names]
    ):
        fix = "Export the images to images/ as JPEG or PNG, and any depth to depth/ as 16-bit PNG."
        return FileError(root, f"has no color images. It has {description}.", fix)
    return FileError(root, "has no color images.", fix)


def _require_one_source_of_objects(file_index: FileIndex, config_file: DatasetConfigFile) -> None:
    """Raise FileError if there are both instance-id images and annotation files."""
    if file_index.groups["instances"] and (groups := file_index.groups["annotations"]):
        problem = f"has `instances`, but {groups[0].first_path} annotates objects too."
        raise FileError(config_file.path, problem, "Add `annotations: none`, or remove `instances`.")


def _list_required_keys(file_index: FileIndex, options: DatasetReadOptions) -> list[ConfigKey]:
    """Return the kinds of files that the tasks need. Segmentation needs annotations only if there are no masks."""
    keys: list[ConfigKey] = ["depth"]
    has_instances = bool(file_index.groups["instances"])
    if options.includes_task("segment") or (has_instances and options.includes_task("detect")):  # for their classes
        keys.append("masks")
    if options.includes_task("detect") or (options.includes_task("segment") and not file_index.groups["masks"]):
        keys.append("annotations")
    return keys


def _match_required_files(
    matcher: FileMatcher, file_index: FileIndex, required_keys: list[ConfigKey], options: DatasetReadOptions
) -> DatasetMatches:
    """Match depth, the files of `required_keys` and any auxiliary input to the images."""
    groups = file_index.groups
    depth = matcher.match_files("depth", groups["depth"])
    masks: Matches[str] = {}
    if "masks" in required_keys:
        mask_groups = exclude_object_masks(groups["masks"], matcher.images, matcher.config_file, matcher.diagnostics)
        masks = matcher.match_files("masks", mask_groups)
    annotations = matcher.match_annotations(groups["annotations"]) if "annotations" in required_keys else {}
    instances = matcher.match_files("instances", groups["instances"]) if "annotations" in required_keys else {}
    modality = matcher.config_file.resolve_modality(options)
    auxiliary_inputs = {} if modality == "depth" else matcher.match_files(modality, groups[modality])
    return DatasetMatches(depth, masks, annotations, instances, auxiliary_inputs, matcher.excluded_images)


def _read_calibrations(file_index: FileIndex, diagnostics: Diagnostics) -> dict[PathParts, Calibration]:
    """Return the calibrations by the directory that they apply to. An invalid file causes only a warning."""
    image_directories = collect_ancestors(group.directory for group in file_index.groups["images"])
    cameras = {}
    for camera_file in file_index.camera_files:
        parts = camera_file.directory.parts
        # A file in a directory such as calibration/ applies to the parent. One in depth/ describes the depth camera.
        if parts not in image_directories and not DEPTH_PATTERN.search(parts[-1]):
            parts = parts[:-1]
        if parts not in cameras:
            with diagnostics.capture_errors(severity="warning"):
                cameras[parts] = read_calibration(camera_file.path)
    return cameras


def _build_samples(
    images: ImageIndex,
    matches: DatasetMatches,
    listed_splits: dict[int, list[str]],
    cameras: dict[PathParts, Calibration],
) -> Iterator[Sample]:
    """Yield one sample for each split of each image."""
    splits_with_list = {split for splits in listed_splits.values() for split in splits}
    camera_by_group = {group: _find_calibration(group.directory, cameras) for group in dict.fromkeys(images.groups)}
    for image_index, (path, group) in enumerate(zip(images.paths, images.groups, strict=True)):
        if image_index in matches.excluded_images:
            continue
        splits = listed_splits.get(image_index)
        if not splits:
            # A split that has a list contains only the listed images.
            path_splits = _list_path_splits(image_index, images, matches)
            splits = [split for split in path_splits if split not in splits_with_list] or [UNSPLIT]
        for split in splits:
            yield Sample(
                split,
                path,
                depth=_select_source(matches.depth, image_index, split),
                mask=_select_source(matches.masks, image_index, split),
                boxes=_select_source(matches.annotations, image_index, split),
                camera=camera_by_group[group],
                auxiliary_input=_select_source(matches.auxiliary_inputs, image_index, split),
            )


def _find_calibration(directory: Directory, cameras: dict[PathParts, Calibration]) -> Calibration | None:
    """Return the calibration of `directory` or of its nearest ancestor that has one."""
    return next((cameras[parts] for parts in list_prefixes(directory.parts) if parts in cameras), None)


def _list_path_splits(image_index: int, images: ImageIndex, matches: DatasetMatches) -> list[str]:
    """Return the split in the image's path, or else those in the paths of its masks and annotations."""
    if split := images.groups[image_index].path_info.split:
        return [split]
    groups = [match.group for match in matches.masks.get(image_index, ())]
    groups += [match.group for match in matches.annotations.get(image_index, ())]
    groups += [match.group for match in matches.instances.get(image_index, ())]
    return list(dict.fromkeys(group.path_info.split for group in groups if group.path_info.split))


def _select_source[T](matches: Matches[T], image_index: int, split: str) -> T | None:
    """Return the source of the image's match for `split`, or else that of its first match."""
    image_matches = matches.get(image_index)
    if not image_matches:
        return None
    for match in image_matches:
        if match.group.path_info.split == split:
            return match.source
    return image_matches[0].source


def _assign_unannotated_to_train(sample: Sample) -> Sample:
    """Return `sample` in the split train if it has no annotations, from whose file it would have taken a split."""
    is_unassigned = sample.split == UNSPLIT and sample.mask is None and sample.boxes is None
    return replace(sample, split="train") if is_unassigned else sample


def _drop_samples_without_split(
    samples: list[Sample], externally_used_images: Collection[object], diagnostics: Diagnostics
) -> list[Sample]:
    """Return the samples that have a split, and warn about the others unless they are in `externally_used_images`."""
    paths = [sample.rgb for sample in samples if sample.split == UNSPLIT and sample.rgb not in externally_used_images]
    fix = "Such images are skipped. Add them to a split's list, directory or COCO file."
    diagnostics.add_for_files("warning", paths, "is in none of the splits.", fix)
    return [sample for sample in samples if sample.split != UNSPLIT]


def _describe_layout(matches: DatasetMatches) -> str:
    """Return the value of `layout` in the JSON reports."""
    formats = dict.fromkeys(image_matches[0].group.annotation_format for image_matches in matches.annotations.values())
    names = [annotation_format.name for annotation_format in formats if annotation_format]
    if matches.instances:
        names.append("instance-id")
    return f"directories with {' and '.join(names)} annotations" if names else "directories"

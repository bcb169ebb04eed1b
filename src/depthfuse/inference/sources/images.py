"""Finds the images that `predict` is given, and pairs each with its depth file and its auxiliary file."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.inference.sources.base import ESTIMATE_FIX, FrameInput
from depthfuse.inference.sources.image_layout import (
    find_depth_directory,
    find_image_subdirectory,
    list_file_names,
    require_no_container_depth,
    require_no_unreadable_depth,
    warn_about_unread_depth,
)
from depthfuse.io.auxiliary import AUXILIARY_SUFFIXES
from depthfuse.io.dataset_files import COCO_IMAGES_FILE, COCO_RESULTS_FILE
from depthfuse.io.depth_selection import select_depth_files, select_unreadable_depth
from depthfuse.io.file_classification import classify_files, list_visible_files
from depthfuse.io.file_pairing import Pairing, get_stem, pair_files, sort_by_timestamp
from depthfuse.io.files import require_file
from depthfuse.io.unsupported_files import describe_unsupported_content, select_unsupported_images
from depthfuse.progress import log

_MAX_LOGGED_PATHS = 10


def find_image_inputs(source: Path, depth: Path | None, auxiliary: Path | None, use_depth: bool) -> list[FrameInput]:
    """Return the inputs of the image or the directory `source`. `depth` and `auxiliary` are files or directories."""
    if source.is_dir():
        inputs = _find_directory_inputs(source, depth, use_depth)
    else:
        inputs = [_find_single_input(source, depth, use_depth)]
    if auxiliary is not None:
        inputs = _attach_auxiliary_files(inputs, source, auxiliary)
    return _assign_output_stems(inputs)


def _find_single_input(image_path: Path, depth: Path | None, use_depth: bool) -> FrameInput:
    """Return the input of one image. If `depth` is a directory, the image's depth file is looked up in it."""
    require_file(image_path)
    if depth is not None and depth.is_dir():
        depth = _find_depth_file(image_path, depth)
    elif depth is None and use_depth:
        warn_about_unread_depth(image_path)
    if depth is not None:
        require_file(depth)
    return FrameInput(image_path, depth if use_depth else None)


def _find_depth_file(image_path: Path, depth_directory: Path) -> Path:
    """Return the only file in `depth_directory` that matches the name or the timestamp of `image_path`."""
    depth_paths = _list_depth_files(depth_directory, image_path.parent)
    pairing = _pair_paths([image_path], depth_paths)
    if message := _describe_conflicts(pairing, [image_path], depth_paths).get(0):
        raise DepthfuseError(message)
    if 0 not in pairing.matches:
        raise DepthfuseError(
            f"{depth_directory} has no depth file named like {image_path}. Give --depth the file itself."
        )
    return depth_paths[pairing.matches[0]]


def _find_directory_inputs(directory: Path, depth: Path | None, use_depth: bool) -> list[FrameInput]:
    """Return the inputs of the images in `directory`, whose depth files are in `depth`, or else near them."""
    if depth is not None and not depth.is_dir():
        raise DepthfuseError(
            f"{depth} is not a directory, but {directory} is. Give --depth a directory of depth files."
        )
    has_separate_depth = depth is not None and not depth.samefile(directory)
    files = classify_files(directory, list_visible_files(directory), expects_images=has_separate_depth)
    file_names = list_file_names(directory)
    if not files.images:
        if (image_directory := find_image_subdirectory(directory)) and list_visible_files(image_directory):
            return _find_directory_inputs(image_directory, depth, use_depth)
        if description := describe_unsupported_content(file_names):
            raise FileError(directory, f"has no color images. It has {description}.", "Export JPEG or PNG images.")
        raise DepthfuseError(
            f"{directory} contains no color images. Give the directory that contains them, not one of its parents."
        )
    if skipped_names := files.ambiguous + select_unsupported_images(file_names):
        message = "%s is skipped, because it is not a color image in a supported format (%d such files)."
        log.warning(message, directory / skipped_names[0], len(skipped_names))

    image_paths = [directory / name for name in sort_by_timestamp(files.images)]
    if not use_depth:
        return _attach_depth_files(image_paths, [], is_discovered=False)
    depth_directory = depth or directory
    depth_paths = [directory / name for name in files.depth] if depth is None else _list_depth_files(depth, directory)
    if depth is None and not depth_paths and (nearby_directory := find_depth_directory(image_paths)):
        log.info("Using the depth in %s.", nearby_directory)
        depth_directory = nearby_directory
        depth_paths = _list_depth_files(nearby_directory, directory)
    if depth is None and not depth_paths:
        require_no_container_depth(image_paths, file_names)
    inputs = _attach_depth_files(image_paths, depth_paths, is_discovered=depth is None)
    _require_all_depth_readable(inputs, depth_directory, is_depth_directory=not depth_directory.samefile(directory))
    if depth is not None and not depth_paths:
        raise DepthfuseError(f"{depth} contains no depth files. Give the directory that does, or omit --depth.")
    return inputs


def _require_all_depth_readable(inputs: list[FrameInput], directory: Path, *, is_depth_directory: bool) -> None:
    """Raise FileError if `directory` has depth in an unsupported format for the `inputs` that have no depth."""
    stems = [frame_input.path.stem for frame_input in inputs if frame_input.depth is None]
    if not stems:
        return
    names = select_unreadable_depth(list_file_names(directory), is_depth_directory=is_depth_directory)
    if len(stems) < len(inputs):  # the other files are copies of readable depth
        pairing = pair_files(stems, [get_stem(name) for name in names], by_time=True)
        names = [names[index] for index in pairing.matches.values()]
    require_no_unreadable_depth(directory, names)


def _list_depth_files(directory: Path, image_directory: Path) -> list[Path]:
    """Return the depth files in `directory`. They are classified by name and content if it also holds the images."""
    names = list_visible_files(directory)
    if directory.samefile(image_directory):
        names = classify_files(directory, names, expects_images=False).depth
    else:
        names = select_depth_files(directory, names)
    return [directory / name for name in names]


def _attach_depth_files(image_paths: list[Path], depth_paths: list[Path], *, is_discovered: bool) -> list[FrameInput]:
    """Return each image with its depth file. An image without one is an error if a depth file is unmatched too."""
    pairing = _pair_paths(image_paths, depth_paths)
    conflict_messages = _describe_conflicts(pairing, image_paths, depth_paths)
    unmatched_paths = [depth_paths[index] for index in pairing.unmatched]
    if unmatched_paths:
        names = ", ".join(map(str, unmatched_paths[:_MAX_LOGGED_PATHS]))
        log.warning("Unmatched depth files (%d): %s.", len(unmatched_paths), names)

    inputs = []
    for index, image_path in enumerate(image_paths):
        if index in conflict_messages:
            message = f"{conflict_messages[index]} {ESTIMATE_FIX}" if is_discovered else conflict_messages[index]
            inputs.append(FrameInput(image_path, error_message=message))
        elif index in pairing.matches:
            inputs.append(FrameInput(image_path, depth_paths[pairing.matches[index]]))
        elif unmatched_paths:
            message = (
                f"{image_path} has no depth file with its name or timestamp, while {unmatched_paths[0]} has no image. "
                "Name each depth file like its image, or use --depth-source estimated."
            )
            inputs.append(FrameInput(image_path, error_message=message))
        else:
            if depth_paths:
                log.warning("%s has no depth file with its name.", image_path)
            inputs.append(FrameInput(image_path))
    return inputs


def _pair_paths(image_paths: list[Path], depth_paths: list[Path]) -> Pairing:
    image_stems = [get_stem(path.name) for path in image_paths]
    depth_stems = [get_stem(path.name) for path in depth_paths]
    return pair_files(image_stems, depth_stems, by_time=True)


def _describe_conflicts(pairing: Pairing, image_paths: list[Path], depth_paths: list[Path]) -> dict[int, str]:
    """Return an error message for each image whose depth file is ambiguous, by image index."""
    messages: dict[int, str] = {}
    for image_indices, depth_indices in pairing.conflicts:
        paths = [image_paths[index] for index in image_indices] + [depth_paths[index] for index in depth_indices]
        message = f"{' and '.join(map(str, paths))} cannot be paired one to one. Rename them."
        messages |= dict.fromkeys(image_indices, message)
    return messages


def _attach_auxiliary_files(inputs: list[FrameInput], source: Path, auxiliary: Path) -> list[FrameInput]:
    """Return `inputs` with the file `auxiliary`, or each with its file in the directory `auxiliary`."""
    if not (auxiliary.is_dir() or source.is_dir()):
        require_file(auxiliary)
        return [replace(frame_input, auxiliary_path=auxiliary) for frame_input in inputs]
    if not auxiliary.is_dir() or auxiliary.samefile(source):
        raise DepthfuseError(
            f"{auxiliary} is not a directory separate from {source}. Give --extra a directory with only those files."
        )
    names = list_visible_files(auxiliary, AUXILIARY_SUFFIXES)
    image_stems = [frame_input.path.stem for frame_input in inputs]
    matches = pair_files(image_stems, [get_stem(name) for name in names], by_time=True).matches
    paired_inputs = []
    for index, frame_input in enumerate(inputs):
        if index in matches:
            paired_inputs.append(replace(frame_input, auxiliary_path=auxiliary / names[matches[index]]))
        else:
            message = f"{frame_input.path} has no unique file with its name or timestamp in {auxiliary}. Rename them."
            paired_inputs.append(replace(frame_input, error_message=message))
    return paired_inputs


def _assign_output_stems(inputs: list[FrameInput]) -> list[FrameInput]:
    """Return `inputs` with output stems that are unique, also on a case-insensitive file system."""
    stem_counts = Counter(frame_input.path.stem.lower() for frame_input in inputs)
    used_stems = {get_stem(COCO_RESULTS_FILE), get_stem(COCO_IMAGES_FILE)}
    named_inputs = []
    for frame_input in inputs:
        path = frame_input.path
        stem = path.stem if stem_counts[path.stem.lower()] == 1 else path.name
        while stem.lower() in used_stems:
            stem += "_"
        used_stems.add(stem.lower())
        named_inputs.append(replace(frame_input, output_stem=stem))
    return named_inputs

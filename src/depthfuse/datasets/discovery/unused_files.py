"""Step 5 of discovery: report files that appear to be annotations or depth, so that no run omits them unnoticed."""

from collections import Counter, defaultdict
from pathlib import Path

from depthfuse.datasets.annotations.formats import describe_formats
from depthfuse.datasets.annotations.unsupported_formats import identify_unsupported_format
from depthfuse.datasets.config import DatasetConfigFile
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.config_suggestions import format_config_choices, list_patterns, merge_patterns
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileGroup, FileIndex
from depthfuse.datasets.discovery.file_matches import Matches
from depthfuse.datasets.discovery.image_index import ImageIndex
from depthfuse.datasets.discovery.path_parser import PathInfo, PathParser
from depthfuse.io.depth_selection import select_unreadable_depth
from depthfuse.io.directory_scan import Directory
from depthfuse.io.file_pairing import extract_numbers, get_frame_key, get_stem, get_suffix, pair_files
from depthfuse.io.masks import MASK_SUFFIXES
from depthfuse.io.name_patterns import DISPARITY_PATTERN, is_depth_name
from depthfuse.io.unsupported_files import select_unsupported_images
from depthfuse.io.unsupported_formats import get_unsupported_format

_DESCRIPTION_BY_KEY: dict[ConfigKey, str] = {"annotations": "annotations", "masks": "a mask", "depth": "depth"}
_CONVERSION_FIX_BY_KEY: dict[ConfigKey, str] = {
    "annotations": f"Export the annotations as {describe_formats()}.",
    "masks": "Export the masks as PNG.",
    "depth": "Export the depth as 16-bit PNG, TIFF, NPY or EXR.",
}
_UNSUPPORTED_MASK_SUFFIXES = (".npz", ".raw", ".bin", ".h5", ".hdf5", ".pkl", ".pt", ".nii", ".gz", ".psd", ".exr")
# Images in a directory of labels are classified by their content. The others are by-products of tools.
_NON_LABEL_SUFFIXES = MASK_SUFFIXES | {".cache", ".db", ".ini", ".log", ".md", ".py"}
_MAX_PAIRED_GROUP_COUNT = 20  # the number of ambiguous groups that are tested for names that match images


def select_unsupported_files(names: list[str], path_info: PathInfo) -> dict[ConfigKey, list[str]]:
    """Return, by key, those of one directory's file `names` that are in an unsupported format."""
    names_by_key: dict[ConfigKey, list[str]] = {
        "depth": select_unreadable_depth(names, is_depth_directory=path_info.kind == "depth")
    }
    if path_info.kind == "annotations":
        names_by_key["masks"] = [name for name in names if get_suffix(name) in _UNSUPPORTED_MASK_SUFFIXES]
    elif path_info.kind != "depth":
        names_by_key["images"] = select_unsupported_images(names)
    return names_by_key


def list_unread_label_files(
    file_index: FileIndex, directories: list[Directory], parser: PathParser, names_by_directory: dict[str, list[str]]
) -> list[str]:
    """Return the paths of the files in directories such as labels/, if nothing else indicates any labels."""
    for key in ("masks", "annotations"):
        if file_index.groups[key] or file_index.unsupported_paths[key]:
            return []
    paths: list[str] = []
    for directory in directories:
        path_info = parser.parse(directory.parts)
        if path_info.kind == "annotations" and path_info.is_kind_certain:
            names = [name for name in names_by_directory[directory.path] if get_suffix(name) not in _NON_LABEL_SUFFIXES]
            paths += map(directory.get_file_path, names)
    return paths


def report_unsupported_files(
    file_index: FileIndex, config_file: DatasetConfigFile, required_keys: list[ConfigKey], diagnostics: Diagnostics
) -> None:
    """Report an error for files of `required_keys` in unsupported formats, and a warning for such images."""
    for key in required_keys:
        choices = format_config_choices(config_file, key, [list_patterns(file_index.groups[key])])
        fix = f"{_CONVERSION_FIX_BY_KEY[key]} If the files are not needed, exclude them. {choices}"
        paths = _list_unique_depth_paths(file_index) if key == "depth" else file_index.unsupported_paths[key]
        for format_name, format_paths in _group_by_format(paths, key).items():
            problem = f"appears to be {_DESCRIPTION_BY_KEY[key]} in an unsupported format ({format_name})."
            diagnostics.add_for_files("error", format_paths, problem, fix)

    problem = "is an image in an unsupported format."
    fix = "Such images are skipped. Save them as JPEG."
    diagnostics.add_for_files("warning", file_index.unsupported_paths["images"], problem, fix)


def _list_unique_depth_paths(file_index: FileIndex) -> list[str]:
    """Return the depth files in unsupported formats that are not copies of readable depth."""
    paths = file_index.unsupported_paths["depth"]
    readable_groups = file_index.groups["depth"]
    if not paths or not readable_groups:
        return paths
    # Counting the frames by key also covers sequences that repeat the same file names.
    missing_counts = Counter(get_frame_key(stem) for group in file_index.groups["images"] for stem in group.stems)
    if missing_counts.total() <= sum(len(group.file_names) for group in readable_groups):
        return []
    missing_counts -= Counter(get_frame_key(stem) for group in readable_groups for stem in group.stems)
    return [path for path in paths if get_frame_key(Path(path).stem) in missing_counts]


def _group_by_format(paths: list[str], key: ConfigKey) -> dict[str, list[str]]:
    """Return `paths` by the name of their format, which one file determines for each directory and suffix."""
    paths_by_location = defaultdict(list)
    for path in paths:
        paths_by_location[Path(path).parent, get_suffix(path)].append(path)
    paths_by_format: defaultdict[str, list[str]] = defaultdict(list)
    for (_, suffix), location_paths in paths_by_location.items():
        format_name = identify_unsupported_format(location_paths[0]) if key == "annotations" else None
        paths_by_format[format_name or get_unsupported_format(location_paths[0]) or suffix] += location_paths
    return paths_by_format


def report_ambiguous_files(
    file_index: FileIndex,
    images: ImageIndex,
    config_file: DatasetConfigFile,
    required_keys: list[ConfigKey],
    diagnostics: Diagnostics,
) -> None:
    """Report an error for ambiguous files that the run may need and whose names match images, and else a warning."""
    groups_by_key = dict(file_index.ambiguous_groups)
    has_labels = file_index.groups["masks"] or file_index.groups["annotations"] or file_index.groups["instances"]
    if not has_labels and not file_index.unsupported_paths["annotations"]:  # they would belong to those annotations
        groups_by_key["masks"] = groups_by_key.get("masks", []) + file_index.ignored_mask_groups

    for key, groups in groups_by_key.items():
        if key == "masks" and key not in required_keys:
            continue
        used_patterns = list_patterns(file_index.groups[key])
        example_paths = _list_example_paths(groups)
        may_be_needed = key in required_keys and (key == "masks" or not used_patterns)
        if may_be_needed and any(_matches_any_image(group, images) for group in groups[:_MAX_PAIRED_GROUP_COUNT]):
            problem = (
                f"appears to be {_DESCRIPTION_BY_KEY[key]}, but neither its name nor its directory's confirms that."
            )
            choices = [[pattern] for pattern in merge_patterns(list_patterns(groups))]
            fix = format_config_choices(config_file, key, [*choices, used_patterns])
            if key == "masks":
                fix = f"If its values are instance ids, select it with the key `instances`. {fix}"
            diagnostics.add_for_files("error", example_paths, problem, fix)
        elif may_be_needed and key == "depth" and (path := _find_numbered_depth_file(groups, images)):
            problem = "is named as depth and has the number of an image, but is not paired with it."
            fix = (
                f'Give a pattern in {config_file.path}, as in `depth: "{{name}}_depth{get_suffix(path)}"`, '
                "or write `depth: none`."
            )
            diagnostics.add_error(path, problem, fix)
        else:
            problem = "is not used, nor are the similar files in its directory."
            fix = f"If such files are part of the dataset, specify their directory in {config_file.path}."
            diagnostics.add_for_files("warning", example_paths, problem, fix)


def _find_numbered_depth_file(groups: list[FileGroup], images: ImageIndex) -> str | None:
    """Return the first file of a group if it is named as depth and has the numbers of an image, or else None."""
    image_numbers = set(map(extract_numbers, images.stems)) - {()}
    for group in groups:
        stem = get_stem(group.file_names[0])
        if is_depth_name(stem) and extract_numbers(stem) in image_numbers:
            return group.first_path
    return None


def _list_example_paths(groups: list[FileGroup]) -> list[str]:
    """Return the first file of each distinct pattern, in the order of each pattern's last group."""
    path_by_pattern = {group.pattern: group.first_path for group in reversed(groups)}
    return list(reversed(path_by_pattern.values()))


def _matches_any_image(group: FileGroup, images: ImageIndex) -> bool:
    """Return whether any file in `group` has the name or the timestamp of an image in its scope."""
    image_indices = images.list_in_scope(images.find_scope(group.path_info))
    pairing = pair_files([images.stems[index] for index in image_indices], group.stems, by_time=True)
    return bool(pairing.matches or pairing.conflicts)


def report_disparity_without_unit(depth_matches: Matches[str], diagnostics: Diagnostics) -> None:
    """Report an error for depth files that are named as disparity, in a dataset that states no unit."""
    groups = dict.fromkeys(image_matches[0].group for image_matches in depth_matches.values())
    paths = [group.first_path for group in groups if DISPARITY_PATTERN.search(f"{group.pattern} {group.file_names[0]}")]
    fix = "Specify its encoding with --depth-unit (disparity, 1/256px, 1/16px), and give --camera a baseline."
    diagnostics.add_for_files("error", paths, "is named as disparity, which is not depth.", fix)

"""Part of step 2 of discovery: group one directory's annotation files by format."""

from dataclasses import replace

from depthfuse.datasets.annotations.format_detection import DetectionContext
from depthfuse.datasets.annotations.formats import detect_formats
from depthfuse.datasets.annotations.interface import MultiImageFormat
from depthfuse.datasets.discovery.config_suggestions import build_pattern, replace_split_with_wildcard
from depthfuse.datasets.discovery.file_groups import FileGroup
from depthfuse.datasets.discovery.path_parser import PathParser
from depthfuse.io.directory_scan import parse_name
from depthfuse.io.file_pairing import get_stem


def group_annotation_files(
    candidates: FileGroup, parser: PathParser, *, is_explicit: bool
) -> tuple[list[FileGroup], list[str]]:
    """Return the annotation groups among `candidates`, and the paths of annotation files in unsupported formats.

    `is_explicit` means that `annotations` in dataset.yaml names the candidates.
    """
    path_info = candidates.path_info
    context = DetectionContext(
        candidates.directory,
        candidates.file_names,
        is_explicit=is_explicit,
        expects_annotations=is_explicit or (path_info.kind == "annotations" and path_info.is_kind_certain),
        has_split_name=lambda name: bool(parser.parse_file_split(get_stem(name))),
    )
    detection = detect_formats(candidates.file_names, context)

    groups = []
    for annotation_format, names in detection.names_by_format.items():
        if isinstance(annotation_format, MultiImageFormat):
            for name in names:
                split = _parse_split(name, parser, is_only_file=len(names) == 1) or path_info.split
                pattern = build_pattern(candidates.directory, parser, replace_split_with_wildcard(name))
                file_info = replace(path_info, split=split)
                groups.append(FileGroup(candidates.directory, file_info, [name], pattern, annotation_format))
        else:
            file_pattern = None if path_info.kind == "annotations" else f"*{annotation_format.suffix}"
            pattern = build_pattern(candidates.directory, parser, file_pattern)
            stems = _select_captured_stems(candidates, names)
            groups.append(FileGroup(candidates.directory, path_info, names, pattern, annotation_format, stems))
    return groups, [candidates.directory.get_file_path(name) for name in detection.unsupported_names]


def _parse_split(file_name: str, parser: PathParser, *, is_only_file: bool) -> str | None:
    """Return the split in a multi-image file's name. A single file such as test_export.json states none."""
    stem = get_stem(file_name)
    if is_only_file and parse_name(stem).remainder.endswith("export"):
        return None
    return parser.parse_file_split(stem)


def _select_captured_stems(group: FileGroup, file_names: list[str]) -> list[str] | None:
    """Return the entries of `group.captured_stems` for `file_names`, or None if the group has none."""
    if not group.captured_stems:
        return None
    stem_by_name = dict(zip(group.file_names, group.captured_stems, strict=True))
    return [stem_by_name[name] for name in file_names]

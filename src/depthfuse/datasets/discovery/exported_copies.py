"""Part of step 4 of discovery: merge the copies of images in an annotation tool's export with their originals.

The export has the annotations and the splits, and the originals have the depth. Each copy receives the files of its
original, and the original is excluded.
"""

from typing import Any, NamedTuple

from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.file_matches import DatasetMatches, Matches
from depthfuse.datasets.discovery.image_index import ImageIndex
from depthfuse.io.file_pairing import has_export_suffix, pair_files
from depthfuse.io.image_similarity import is_same_image

_MAX_COMPARISON_COUNT = 5
_COMPARISON_SIZE = (32, 24)


class _CopySet(NamedTuple):
    """The index of an original image, and those of the images that are named like copies of it."""

    original: int
    copies: list[int]


def merge_exported_copies(images: ImageIndex, matches: DatasetMatches, diagnostics: Diagnostics) -> None:
    """Give each copy the matches of its original, in place. Report an error if copies are augmented or padded."""
    single_copies, multiple_copies = _pair_copies_by_name(images, matches)
    stride = len(single_copies) // _MAX_COMPARISON_COUNT + 1
    sampled_sets = single_copies[::stride] + multiple_copies[:_MAX_COMPARISON_COUNT]
    are_identical = [_has_identical_copy(images, copy_set) for copy_set in sampled_sets]
    has_export_names = any(has_export_suffix(images.stems[copy_set.copies[0]]) for copy_set in sampled_sets)
    if not any(are_identical) and not has_export_names:
        return  # these are not copies, but another sequence with the same file names

    if multiple_copies or not all(are_identical):
        paths = [images.paths[index] for copy_set in multiple_copies or sampled_sets for index in copy_set.copies]
        problem = "is an altered copy of an image that has depth or a mask, which is not aligned with the copy."
        fix = "Export the annotations again, without augmentation or padding. If it is a different image, rename it."
        diagnostics.add_for_files("error", paths, problem, fix)
        return

    all_matches: list[Matches[Any]] = [
        matches.depth,
        matches.auxiliary_inputs,
        matches.masks,
        matches.annotations,
        matches.instances,
    ]
    for original, (copy,) in single_copies:
        for matches_by_image in all_matches:
            if original in matches_by_image:
                matches_by_image[copy] = matches_by_image[original]
        matches.excluded_images.add(original)


def _pair_copies_by_name(images: ImageIndex, matches: DatasetMatches) -> tuple[list[_CopySet], list[_CopySet]]:
    """Return the originals with exactly one copy, and those with several."""
    raster_matches = matches.depth or matches.auxiliary_inputs or matches.masks
    if not raster_matches:
        return [], []
    copies = [
        index
        for index, stem in enumerate(images.stems)
        if index not in raster_matches
        and (index in matches.masks or index in matches.annotations or has_export_suffix(stem))
    ]

    # An image that has the same kind of annotation as the copies is not an original.
    annotated_indices: set[int] = set()
    for matched_indices in (matches.masks.keys(), matches.annotations.keys()):
        if not matched_indices.isdisjoint(copies):
            annotated_indices.update(matched_indices)
    originals = [index for index in raster_matches if index not in annotated_indices]

    copy_stems = [images.stems[index] for index in copies]
    original_stems = [images.stems[index] for index in originals]
    pairing = pair_files(copy_stems, original_stems, by_number=False)
    single_copies = [
        _CopySet(originals[original_position], [copies[copy_position]])
        for copy_position, original_position in pairing.matches.items()
    ]
    multiple_copies = [
        _CopySet(originals[original_positions[0]], [copies[position] for position in copy_positions])
        for copy_positions, original_positions in pairing.conflicts
        if len(original_positions) == 1
    ]
    return single_copies, multiple_copies


def _has_identical_copy(images: ImageIndex, copy_set: _CopySet) -> bool:
    """Return whether the thumbnail of any copy in `copy_set` matches that of the original."""
    original_path = images.paths[copy_set.original]
    return any(is_same_image(images.paths[index], original_path, _COMPARISON_SIZE) for index in copy_set.copies)

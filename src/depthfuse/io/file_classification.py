"""Classifies the files of one directory as images, depth maps or masks, by their names and pixel formats."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from depthfuse.io.depth_files import DEPTH_SUFFIXES
from depthfuse.io.depth_selection import GENERIC_DEPTH_SUFFIXES, can_contain_depth, select_depth_files
from depthfuse.io.file_pairing import KeyFunction, extract_numbers, get_frame_key, get_stem, get_suffix, pair_files
from depthfuse.io.images import IMAGE_SUFFIXES, JPEG_SUFFIXES, PixelFormat, detect_pixel_format
from depthfuse.io.masks import is_mask_like
from depthfuse.io.name_patterns import (
    CONFIDENCE_PATTERN,
    MASK_PATTERN,
    PREVIEW_PATTERN,
    RENDER_PASS_PATTERN,
    is_depth_name,
    is_image_name,
)

_MIN_DEPTH_ARRAY_BYTES = 1024  # a smaller NPY file is a matrix, such as intrinsics
_FORMAT_SAMPLE_COUNT = 12


@dataclass(frozen=True)
class ClassifiedFiles:
    """The file names of one directory, by kind."""

    images: list[str]
    depth: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    ambiguous: list[str] = field(default_factory=list)  # mask-like files that share only a number with an image


def list_visible_files(directory: Path, suffixes: Collection[str] = DEPTH_SUFFIXES) -> list[str]:
    """Return the sorted names in `directory` that have one of `suffixes` and are not hidden."""
    names = (path.name for path in directory.iterdir())
    return sorted(name for name in names if get_suffix(name) in suffixes and name[0] != ".")


def exclude_previews(names: list[str]) -> list[str]:
    """Return a depth directory's file names without the visualizations of files that are also in `names`."""
    candidates = {name for name in names if get_suffix(name) in JPEG_SUFFIXES or PREVIEW_PATTERN.search(name)}
    if not candidates:
        return list(names)
    raw_keys = {get_frame_key(get_stem(name)) for name in names if name not in candidates}
    previews = {name for name in candidates if get_frame_key(PREVIEW_PATTERN.sub("", get_stem(name))) in raw_keys}
    return [name for name in names if name not in previews]


def classify_files(directory: Path, names: list[str], expects_images: bool) -> ClassifiedFiles:
    """Classify the files `names` of `directory`. Previews and confidence maps are omitted from the result.

    `expects_images` means that the directory is meant for images, so that a 16-bit grayscale file is one unless it
    accompanies another image.
    """
    return _FileClassifier(directory, names, expects_images).classify()


class _FileClassifier:
    """The steps of `classify_files`. Every set contains file names."""

    def __init__(self, directory: Path, names: list[str], expects_images: bool) -> None:
        self._directory = directory
        self._expects_images = expects_images
        self._stems = {name: get_stem(name) for name in names if get_suffix(name) in DEPTH_SUFFIXES}
        self._named_depth = {name for name, stem in self._stems.items() if is_depth_name(stem)}
        self._named_mask = {name for name, stem in self._stems.items() if MASK_PATTERN.search(stem)}
        self._arrays = {name for name in self._stems if get_suffix(name) not in IMAGE_SUFFIXES}  # such as NPY and EXR
        self._lossless = {name for name in self._stems if get_suffix(name) not in JPEG_SUFFIXES} - self._arrays
        # These two require each lossless file to be opened, so `classify` fills them only if necessary.
        self._pixel_formats: dict[str, PixelFormat] = {}
        self._high_bit_depth: set[str] = set()  # without those that are named as images

    def classify(self) -> ClassifiedFiles:
        """Classify the files by name, then by pixel format, and last by pixel values."""
        if self._has_only_images():
            return ClassifiedFiles(list(self._stems))
        self._detect_pixel_formats()

        previews = self._find_previews()
        masks = self._find_named_masks(previews)
        raw_depth = self._find_raw_depth(masks, previews)
        # 8-bit depth is classified as depth, so that its reader reports it, unless it is a preview of raw depth.
        depth_8bit = self._find_named_8bit_depth(previews)

        unnamed = self._classify_unnamed_files(previews)
        masks |= set(unnamed.masks)
        ambiguous = set(unnamed.ambiguous)
        depth = (raw_depth | depth_8bit | set(unnamed.depth)) - masks - previews - ambiguous
        images = self._stems.keys() - depth - masks - previews - self._arrays - ambiguous
        selected_depth = select_depth_files(self._directory, sorted(depth))
        return ClassifiedFiles(sorted(images), selected_depth, sorted(masks), sorted(ambiguous))

    def _has_only_images(self) -> bool:
        """Return whether the names, and at most a few file headers, show that all files are images."""
        if self._named_depth or self._named_mask or self._arrays:
            return False
        if not self._lossless:
            return True
        return self._expects_images and self._has_unique_numbers() and self._has_uniform_pixel_format()

    def _has_unique_numbers(self) -> bool:
        return len({extract_numbers(stem) for stem in self._stems.values()}) == len(self._stems)

    def _has_uniform_pixel_format(self) -> bool:
        """Return whether evenly spaced pairs of adjacent files all have one pixel format."""
        names = list(self._stems)
        stride = 2 * len(names) // _FORMAT_SAMPLE_COUNT + 1
        sample = [name for start in range(0, len(names), stride) for name in names[start : start + 2]]
        return len({detect_pixel_format(self._directory / name) for name in sample}) == 1

    def _detect_pixel_formats(self) -> None:
        """Fill `_pixel_formats` and `_high_bit_depth` by opening each lossless file."""
        for name in self._lossless:
            self._pixel_formats[name] = detect_pixel_format(self._directory / name)
            if self._pixel_formats[name] == "high_bit_depth" and not is_image_name(self._stems[name]):
                self._high_bit_depth.add(name)

    def _select_counterparts(self, candidates: set[str], get_key: KeyFunction = get_frame_key) -> set[str]:
        """Return the candidates whose key equals that of another file that can be an image.

        A word in a name is insufficient without such an image: face_mask_01.jpg and depth_of_field.jpg are images.
        """
        if not candidates:
            return set()
        images = self._stems.keys() - candidates - self._arrays - self._high_bit_depth - self._named_depth
        image_keys = {get_key(self._stems[name]) for name in images}
        return {name for name in candidates if get_key(self._stems[name]) in image_keys}

    def _select_matching(self, names: set[str], pattern: re.Pattern[str]) -> set[str]:
        return {name for name in names if pattern.search(self._stems[name])}

    def _find_previews(self) -> set[str]:
        """Return the visualizations of depth or masks, and the confidence maps, that accompany an image."""
        named_8bit = (self._named_depth | self._named_mask) - self._high_bit_depth
        visualizations = self._select_matching(named_8bit, PREVIEW_PATTERN)
        confidence_maps = self._select_matching(self._lossless, CONFIDENCE_PATTERN)
        previews = self._select_counterparts(visualizations, _get_number_key)
        return previews | self._select_counterparts(confidence_maps, _get_number_key)

    def _find_named_masks(self, previews: set[str]) -> set[str]:
        """Return the masks among the files that are named as masks.

        These are the array files and the files with an image's key. If any has such a key, all lossless files count.
        Otherwise those count that have an image's numbers and the values of a mask.
        """
        candidates = self._named_mask - previews
        counterparts = self._select_counterparts(candidates)
        masks = counterparts | (candidates & self._arrays)
        if counterparts:
            return masks | (candidates & self._lossless)
        numbered = self._select_counterparts(candidates & self._lossless, _get_number_key)
        return masks | {name for name in numbered if is_mask_like(self._directory / name)}

    def _find_raw_depth(self, masks: set[str], previews: set[str]) -> set[str]:
        """Return the arrays and the high-bit-depth files that can be depth maps."""
        arrays = (self._arrays & self._named_depth) | self._find_unnamed_depth_arrays()
        if self._expects_images and not self._has_paired_depth(masks, previews):
            return arrays | (self._high_bit_depth & self._named_depth)
        return arrays | self._high_bit_depth

    def _find_unnamed_depth_arrays(self) -> set[str]:
        """Return the arrays that are not named as depth, and that may be the only depth of their frame."""
        candidates = self._arrays - self._named_depth
        candidates -= self._select_matching(candidates, RENDER_PASS_PATTERN)
        generic = {name for name in candidates if get_suffix(name) in GENERIC_DEPTH_SUFFIXES}
        candidates -= generic - self._select_counterparts(generic)  # such as poses.npz
        named_raw_depth = self._named_depth & (self._arrays | self._high_bit_depth)
        keys_with_depth = {_get_number_key(self._stems[name]) for name in named_raw_depth}
        return {
            name
            for name in candidates
            if _get_number_key(self._stems[name]) not in keys_with_depth
            and (self._directory / name).stat().st_size >= _MIN_DEPTH_ARRAY_BYTES
            and can_contain_depth(self._directory / name)
        }

    def _has_paired_depth(self, masks: set[str], previews: set[str]) -> bool:
        """Return whether any high-bit-depth file matches an image by name, timestamp or number."""
        images = self._stems.keys() - self._high_bit_depth - self._arrays - masks - previews - self._named_depth
        image_stems = [self._stems[name] for name in images]
        depth_stems = [self._stems[name] for name in self._high_bit_depth - masks]
        if pair_files(image_stems, depth_stems, by_time=True).matches:
            return True
        return bool(self._select_counterparts(self._high_bit_depth, _get_number_key))

    def _find_named_8bit_depth(self, previews: set[str]) -> set[str]:
        """Return the 8-bit files that are named as depth and are not images with such a word in their name."""
        candidates = self._named_depth - previews - self._high_bit_depth - self._arrays
        depth = self._select_counterparts(candidates)
        if not self._expects_images:
            depth |= candidates & self._lossless
        return depth

    def _classify_unnamed_files(self, previews: set[str]) -> ClassifiedFiles:
        """Find masks and 8-bit depth among the lossless files whose names indicate no kind, by their pixel values."""
        candidates = self._lossless - self._named_mask - self._named_depth - previews
        unnamed = [name for name in candidates if not is_image_name(self._stems[name])]
        result = ClassifiedFiles(images=[])
        for (pixel_format, _), group in self._group_by_format_and_ending(unnamed).items():
            if not self._are_mostly_counterparts(group, _get_number_key):
                continue
            if is_mask_like(self._directory / min(group)):
                destination = result.masks
            elif pixel_format == "single_channel_8bit":
                destination = result.depth
            else:
                continue
            if not self._are_mostly_counterparts(group, get_frame_key):
                destination = result.ambiguous
            destination.extend(group)
        return result

    def _are_mostly_counterparts(self, names: set[str], get_key: KeyFunction) -> bool:
        """Return whether more than half of `names` have the key of an image."""
        return 2 * len(self._select_counterparts(names, get_key)) > len(names)

    def _group_by_format_and_ending(self, names: Iterable[str]) -> dict[tuple[PixelFormat, str], set[str]]:
        """Group names by pixel format and by the text after their last digit, or by suffix if they have no digit."""
        groups = defaultdict(set)
        for name in names:
            ending = re.split(r"\d", name)[-1] if extract_numbers(name) else get_suffix(name)
            groups[self._pixel_formats[name], ending].add(name)
        return groups


def _get_number_key(stem: str) -> Hashable:
    """Return the numbers in `stem`, or if it has none, its frame key without words for previews and confidence."""
    return extract_numbers(stem) or get_frame_key(CONFIDENCE_PATTERN.sub("", PREVIEW_PATTERN.sub("", stem)))

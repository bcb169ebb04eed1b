"""Pairs images with their depth or annotation files by name or by timestamp, never by position in a listing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from depthfuse.io.timestamps import match_by_timestamp, parse_timestamps

KeyFunction = Callable[[str], Hashable]

MASK_WORDS = "masks?|labels?|annot(?:ations?)?|seg|segmentation|semantic|gt"
# The names that Isaac Sim, Taskonomy and AirSim use, in this order.
RADIAL_DEPTH_WORDS = "distance_to_camera|depth_euclidean|depth_?perspective"
_PLANAR_DEPTH_WORDS = "distance_to_image_plane|depth_zbuffer|depth_?planar"
DEPTH_WORDS = f"{RADIAL_DEPTH_WORDS}|{_PLANAR_DEPTH_WORDS}|depths?|disparity|disp"  # the longer matches are first
ALIGNED_PATTERN = re.compile(r"(?i)(?<![a-z])(?:aligned|registered|transformed|to_(?:rgb|colou?r))(?![a-z])")

_PIXEL_ENCODING = r"[-_](?:rgb8|bgr8|mono16|z16|16uc1|32fc1)(?!\d)"  # the names that ROS and RealSense use
_KIND_WORD_PATTERN = re.compile(
    rf"(?<![a-z])(?:rgb|colou?r|images?|img|{DEPTH_WORDS}|{MASK_WORDS})(?:{_PIXEL_ENCODING})?(?![a-z])"
)
_SEPARATOR_PATTERN = re.compile(r"[-_.()\s]+")
_ROBOFLOW_SUFFIX_PATTERN = re.compile(r"(?:_(?:jpe?g|png|bmp|tiff?|webp))?(?:_rf_[0-9a-z]{6,})?$")
_LABEL_STUDIO_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}_")
_NUMBER_PATTERN = re.compile(r"\d{1,255}")  # a name that a file lists may exceed the digit limit of int()


def get_stem(name: str) -> str:
    """Return a file name without its last suffix. It is faster than `Path.stem`."""
    return name.rpartition(".")[0] or name


def get_suffix(name: str) -> str:
    """Return a file name's last suffix in lowercase, with the period, or "" if it has none."""
    return name[name.rfind(".") :].lower() if "." in name else ""


def get_frame_key(stem: str) -> str:
    """Return a normalized stem without words for the file's kind, so that f01_color and f01_depth have equal keys."""
    text = unicodedata.normalize("NFC", stem).lower()  # macOS decomposes accented letters
    return _SEPARATOR_PATTERN.sub("_", _KIND_WORD_PATTERN.sub("", text)).strip("_")


def extract_numbers(stem: str) -> tuple[int, ...]:
    """Return the value of each run of digits."""
    return tuple(map(int, _NUMBER_PATTERN.findall(stem)))


def get_natural_sort_key(name: str) -> tuple[tuple[str, int], ...]:
    """Return a sort key that compares runs of digits as numbers, so that 2 precedes 10."""
    return tuple((text, int(digits or 0)) for text, digits in re.findall(r"(\D*)(\d{0,255})", name))


def sort_by_timestamp(names: Sequence[str]) -> list[str]:
    """Sort file names by their timestamps if all have one, and otherwise in natural order."""
    times_s = parse_timestamps([get_stem(name) for name in names])
    if times_s is None:
        return sorted(names, key=get_natural_sort_key)
    return [names[index] for index in times_s.argsort(kind="stable")]


def strip_export_suffix(stem: str) -> str:
    """Return the frame key without the suffix that Roboflow appends, such as _jpg.rf.0a1b2c."""
    return _ROBOFLOW_SUFFIX_PATTERN.sub("", get_frame_key(stem))


def has_export_suffix(stem: str) -> bool:
    """Return whether `stem` ends with the suffix that Roboflow appends."""
    return strip_export_suffix(stem) != get_frame_key(stem)


def get_original_name(stem: str) -> str:
    """Return the frame key without Label Studio's hash prefix and Roboflow's suffix."""
    return _LABEL_STUDIO_PREFIX_PATTERN.sub("", strip_export_suffix(stem))


# (image key, counterpart key), strictest first. A prefix is removed from one side at a time, since it may be a date.
_KEY_FUNCTIONS: tuple[tuple[KeyFunction, KeyFunction], ...] = (
    (str, str),
    (get_frame_key, get_frame_key),
    (strip_export_suffix, strip_export_suffix),
    (get_original_name, strip_export_suffix),
    (strip_export_suffix, get_original_name),
)


@dataclass
class Pairing:
    """The result of `pair_files`, as indices into its two arguments."""

    matches: dict[int, int] = field(default_factory=dict)  # from image to counterpart
    conflicts: list[tuple[list[int], list[int]]] = field(default_factory=list)  # images and counterparts with one key
    unmatched: list[int] = field(default_factory=list)  # counterparts


def pair_files(
    image_stems: Sequence[str], counterpart_stems: Sequence[str], *, by_time: bool = False, by_number: bool = True
) -> Pairing:
    """Match images to their counterparts, such as depth or annotation files, by increasingly lenient keys.

    `by_time` is for sensor data: the remaining stems are matched by timestamp, and aligned files replace unaligned
    ones. With `by_number`, stems are matched by their numbers alone if no key matches any.
    """
    pairing = Pairing()
    # The stems that are still unmatched, by index.
    images = dict(enumerate(image_stems))
    counterparts = dict(enumerate(counterpart_stems))
    if by_time and _has_aligned_stem(counterpart_stems) and not _has_aligned_stem(image_stems):
        counterparts = _prefer_aligned_stems(counterpart_stems)

    for image_key, counterpart_key in _KEY_FUNCTIONS:
        _match_by_key(pairing, images, counterparts, image_key, counterpart_key)

    time_matches = None
    if by_time and images and counterparts:
        time_matches = match_by_timestamp(image_stems, counterpart_stems)
    if time_matches is not None:
        for image_index, counterpart_index in time_matches:
            if image_index in images and counterpart_index in counterparts:
                pairing.matches[image_index] = counterpart_index
                del counterparts[counterpart_index]
    elif (
        by_number and not (pairing.matches or pairing.conflicts) and _has_same_numbering(image_stems, counterpart_stems)
    ):
        # For example, rgb_00050 and sync_depth_00050.
        _match_by_key(pairing, images, counterparts, extract_numbers, extract_numbers)
    pairing.unmatched = list(counterparts)
    return pairing


def _has_aligned_stem(stems: Sequence[str]) -> bool:
    return any(map(ALIGNED_PATTERN.search, stems))


def _prefer_aligned_stems(stems: Sequence[str]) -> dict[int, str]:
    """Return the stems by index without the word "aligned". If 7_depth_aligned exists, 7_depth is omitted."""
    stripped = {index: ALIGNED_PATTERN.sub("", stem) for index, stem in enumerate(stems)}
    aligned_indices = {index for index, stem in stripped.items() if stem != stems[index]}
    aligned_keys = {get_frame_key(stripped[index]) for index in aligned_indices}
    return {
        index: stem
        for index, stem in stripped.items()
        if index in aligned_indices or get_frame_key(stem) not in aligned_keys
    }


def _match_by_key(
    pairing: Pairing,
    images: dict[int, str],
    counterparts: dict[int, str],
    image_key: KeyFunction,
    counterpart_key: KeyFunction,
) -> None:
    """Move the stems whose keys are equal from `images` and `counterparts` to `pairing`, as matches or conflicts."""
    if not (images and counterparts):
        return
    images_by_key = _group_indices(images, image_key)
    for key, counterpart_indices in _group_indices(counterparts, counterpart_key).items():
        if key not in images_by_key:
            continue
        image_indices = images_by_key[key]
        if len(image_indices) == len(counterpart_indices) == 1:
            pairing.matches[image_indices[0]] = counterpart_indices[0]
        else:
            pairing.conflicts.append((image_indices, counterpart_indices))
        for index in image_indices:
            del images[index]
        for index in counterpart_indices:
            del counterparts[index]


def _group_indices(stems: Mapping[int, str], get_key: KeyFunction) -> dict[Hashable, list[int]]:
    """Return the indices of `stems`, grouped by `get_key(stem)`."""
    groups = defaultdict(list)
    for index, stem in stems.items():
        groups[get_key(stem)].append(index)
    return groups


def _has_same_numbering(first_stems: Sequence[str], second_stems: Sequence[str]) -> bool:
    """Return whether each sequence's stems differ only in their numbers, and the two are not offset copies."""
    last_numbers = []
    for stems in (first_stems, second_stems):
        templates = {_NUMBER_PATTERN.sub("\0", stem) for stem in stems}
        if len(templates) != 1 or not extract_numbers(stems[0]):
            return False
        last_numbers.append({extract_numbers(stem)[-1] for stem in stems})
    first_numbers, second_numbers = last_numbers
    # Matching 0 to 11 with 1 to 12 would give each image the counterpart of an adjacent frame.
    offset = min(second_numbers) - min(first_numbers)
    return offset == 0 or {number + offset for number in first_numbers} != second_numbers

"""Decides whether an unknown key in a dataset's YAML file is an error or can be ignored."""

import difflib
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from depthfuse.errors import FileError

# The keys of YOLO's files that have no effect on how the data is read.
_IRRELEVANT_KEYS = frozenset(
    {"download", "roboflow", "flip_idx", "kpt_names", "kpt_oks_sigmas", "minival", "task", "mode", "map"}
    | {"name", "label_smoothing", "mask_ratio", "overlap_mask", "class_weights", "depth_multiple"}
)
_DATA_WORD_PATTERN = re.compile(
    r"depth|disparity|(?<![a-z])unit|align|camera|intrinsic|mask|label|class|ignore|void|mapping|kpt|keypoint"
)
# Such as num_classes and val_images: the lists and the files determine each count.
_COUNT_KEY_PATTERN = re.compile(r"(n|nb|num|number_of|total)_\w+|\w+_(count|num)|(train|val|valid|test)_images")
_MIN_SUGGESTION_SIMILARITY = 0.5
_MIN_TYPO_SIMILARITY = 0.75


def select_ignored_keys(
    path: Path, fields: Mapping[str, object], known_keys: Collection[str], *, allows_other_keys: bool
) -> list[str]:
    """Return the unknown keys in `fields`, which are from `path`. Raise FileError for one that may describe the data.

    Other tools add keys of their own to YOLO's files. With `allows_other_keys`, a key is therefore an error only if it
    resembles one of `known_keys` or contains a word such as "depth" or "label", unless it holds a count.
    """
    unknown_keys = [key for key in fields if key not in known_keys and key not in _IRRELEVANT_KEYS]
    for key in unknown_keys:
        if allows_other_keys and _COUNT_KEY_PATTERN.fullmatch(key) and str(fields[key]).isdecimal():
            continue
        is_typo = bool(difflib.get_close_matches(key, known_keys, n=1, cutoff=_MIN_TYPO_SIMILARITY))
        if allows_other_keys and not is_typo and not _DATA_WORD_PATTERN.search(key):
            continue
        fix = f"Correct or remove it. The keys are: {', '.join(known_keys)}."
        if similar_keys := difflib.get_close_matches(key, known_keys, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY):
            fix = f"Did you mean {similar_keys[0]}? {fix}"
        raise FileError(path, f"has the unknown key {key!r}.", fix)
    return unknown_keys

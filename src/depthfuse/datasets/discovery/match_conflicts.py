"""Part of step 4 of discovery: choose among the files of one kind that match the same image, or report them."""

import json
from dataclasses import dataclass

from depthfuse.datasets.config import DatasetConfigFile
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.config_suggestions import format_config_choices, list_patterns
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileGroup
from depthfuse.datasets.discovery.file_matches import FileMatch, Matches
from depthfuse.datasets.discovery.image_index import ImageIndex
from depthfuse.io.file_pairing import ALIGNED_PATTERN
from depthfuse.io.name_patterns import RADIAL_DEPTH_PATTERN


@dataclass(frozen=True)
class ConflictResolver:
    """Resolves the conflicts among the files of `key`.

    Depth has an order of preference, and masks can have equivalent copies. Any other conflict is an error, because
    nothing indicates which annotations are the current ones.
    """

    key: ConfigKey
    images: ImageIndex
    config_file: DatasetConfigFile
    diagnostics: Diagnostics

    def resolve[T](self, matches: Matches[T], groups: list[FileGroup]) -> None:
        """Reduce each conflict in `matches` to its preferred match, in place, and report those that have none."""
        example_by_pattern: dict[str, FileMatch[T]] = {}
        for image_index, image_matches in matches.items():
            if len(image_matches) == 1 or _are_for_distinct_splits(image_matches):
                continue
            preferred_matches = self._select_preferred(image_index, image_matches)
            if len(preferred_matches) == 1:
                matches[image_index] = (preferred_matches[0],)
                if self.key == "depth":
                    self._report_unused_depth(image_matches, preferred_matches[0].group.pattern)
            else:
                example_by_pattern |= {
                    match.group.pattern: match
                    for match in image_matches
                    if match.group.pattern not in example_by_pattern
                }
        if example_by_pattern:
            self._report_conflict(list(example_by_pattern.values()), groups)

    def _select_preferred[T](self, image_index: int, matches: tuple[FileMatch[T], ...]) -> list[FileMatch[T]]:
        """Return those of an image's `matches` that take precedence."""
        if self.key == "masks":  # masks_npy/ next to masks/ has the same content
            return [match for match in matches if "npy" not in match.group.pattern.lower()]
        if self.key == "depth":  # depth_aligned/ takes precedence over depth/, and depth/ over depth_filled/
            sequence_id = self.images.groups[image_index].path_info.sequence_id
            planar = [match for match in matches if not RADIAL_DEPTH_PATTERN.search(match.group.pattern)]
            aligned = [match for match in planar if ALIGNED_PATTERN.search(match.group.pattern)]
            return aligned or [match for match in planar if match.group.path_info.sequence_id == sequence_id]
        return []

    def _report_unused_depth[T](self, matches: tuple[FileMatch[T], ...], preferred_pattern: str) -> None:
        """Warn about each pattern in `matches` other than `preferred_pattern`."""
        for pattern in dict.fromkeys(match.group.pattern for match in matches):
            if pattern != preferred_pattern:
                fix = f"To use it, write `depth: {json.dumps(pattern)}` in {self.config_file.path}."
                self.diagnostics.add_warning(pattern, f"is ignored, because {preferred_pattern} takes precedence.", fix)

    def _report_conflict[T](self, examples: list[FileMatch[T]], groups: list[FileGroup]) -> None:
        """Report one error. `examples` has one match for each conflicting pattern, and each pattern is one choice."""
        examples = sorted(examples, key=lambda match: match.group.path_info.split is None)  # prefer files with splits
        conflicting_patterns = [match.group.pattern for match in examples]
        choices = []
        for pattern in conflicting_patterns:
            rejected_patterns = set(conflicting_patterns) - {pattern}
            choices.append(list_patterns(group for group in groups if group.pattern not in rejected_patterns))

        first_path, *other_paths = (str(match.source) for match in examples)
        problem = f"conflicts with {', '.join(other_paths) or 'another file'}: they match the same images."
        self.diagnostics.add_error(first_path, problem, format_config_choices(self.config_file, self.key, choices))


def _are_for_distinct_splits[T](matches: tuple[FileMatch[T], ...]) -> bool:
    splits = {match.group.path_info.split for match in matches}
    return None not in splits and len(splits) == len(matches)

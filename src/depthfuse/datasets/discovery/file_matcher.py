"""Step 4 of discovery: match depth maps, masks and annotations to images, and report the files that match none.

A file for one image is paired by its name, within the scope that `ImageIndex.find_scope` gives its directory. A
multi-image annotation file lists the paths of its images.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from depthfuse.datasets.annotations.base import AnnotationSource
from depthfuse.datasets.annotations.interface import MultiImageFormat, PerImageFormat, ReaderOptions
from depthfuse.datasets.config import AUXILIARY_MODALITIES, DatasetConfigFile
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.class_list_resolver import ClassListResolver
from depthfuse.datasets.discovery.config_settings import ConfigSettings
from depthfuse.datasets.discovery.config_suggestions import build_name_pattern, format_config_choices, list_patterns
from depthfuse.datasets.discovery.file_groups import ConfigKey, FileGroup
from depthfuse.datasets.discovery.file_matches import FileMatch, Matches
from depthfuse.datasets.discovery.image_index import ImageIndex, SearchScope
from depthfuse.datasets.discovery.match_conflicts import ConflictResolver
from depthfuse.io.file_pairing import extract_numbers, get_suffix, pair_files

# If depth files are unmatched and more of the images than this lack depth, the cause is not dropped frames.
_MAX_DROPPED_FRAME_FRACTION = 0.25

type _SourceFactory[T] = Callable[[str], T]  # converts a file's path to the source of its match


@dataclass(frozen=True)
class _UnmatchedFiles:
    """The files that match none of the images in their scope."""

    paths: list[str]
    split: str | None
    scope_image_indices: list[int]


@dataclass
class FileMatcher:
    """Matches one kind of file at a time to `images`."""

    root: Path
    images: ImageIndex
    config_file: DatasetConfigFile
    settings: ConfigSettings
    class_lists: ClassListResolver
    diagnostics: Diagnostics
    excluded_images: set[int] = field(default_factory=set)  # their depth may be among the unmatched files

    def match_files(self, key: ConfigKey, groups: list[FileGroup]) -> Matches[str]:
        """Return the paths of the depth maps, masks or auxiliary inputs in `groups`, by image index."""
        matches: Matches[str] = {}
        self._match_by_name(key, groups, matches, create_factory=lambda group: str)
        ConflictResolver(key, self.images, self.config_file, self.diagnostics).resolve(matches, groups)
        return matches

    def match_annotations(self, groups: list[FileGroup]) -> Matches[AnnotationSource]:
        """Return the annotation sources in `groups`, by image index."""
        matches: Matches[AnnotationSource] = {}
        per_image_groups = []
        for group in groups:
            if isinstance(group.annotation_format, MultiImageFormat):
                with self.diagnostics.capture_errors(group.path_info.split):
                    self._match_listed_images(group, group.annotation_format, matches)
            else:
                per_image_groups.append(group)
        self._match_by_name("annotations", per_image_groups, matches, self._create_annotation_factory)
        ConflictResolver("annotations", self.images, self.config_file, self.diagnostics).resolve(matches, groups)
        return matches

    def _create_annotation_factory(self, group: FileGroup) -> _SourceFactory[AnnotationSource]:
        """Return the function that creates an annotation source for a path in `group`, with the group's class list."""
        annotation_format = group.annotation_format
        assert isinstance(annotation_format, PerImageFormat)
        class_names = None
        if annotation_format.uses_class_list:
            with self.diagnostics.capture_errors():
                if class_list := self.class_lists.resolve_for_class_ids(group):
                    class_names = {category.id: category.name for category in class_list.categories}
        options = ReaderOptions(class_names, keypoint_shape=self.settings.get_keypoint_shape(group))
        with self.diagnostics.capture_errors(group.path_info.split):
            annotation_format.validate_files(group.paths, options)
        return partial(annotation_format.create_source, options=options)

    def _match_by_name[T](
        self,
        key: ConfigKey,
        groups: list[FileGroup],
        matches: Matches[T],
        create_factory: Callable[[FileGroup], _SourceFactory[T]],
    ) -> None:
        """Add the files in `groups` to `matches`. Groups with one scope, pattern and format are paired as one batch."""
        batches = defaultdict(list)
        for group in groups:
            batches[self.images.find_scope(group.path_info), group.pattern, group.annotation_format].append(group)

        unmatched_by_batch = []
        for (scope, _, _), batch in batches.items():
            factories = {group: create_factory(group) for group in batch}
            unmatched_by_batch.append(self._match_batch(key, scope, factories, matches))
        # Which images lack a file is known only after all batches.
        for unmatched in unmatched_by_batch:
            if unmatched.paths:
                self._report_unmatched_files(key, unmatched, matches)

    def _match_batch[T](
        self, key: ConfigKey, scope: SearchScope, factories: dict[FileGroup, _SourceFactory[T]], matches: Matches[T]
    ) -> _UnmatchedFiles:
        """Pair the files of the groups in `factories` with the images in `scope`, and add them to `matches`."""
        image_indices = self.images.list_in_scope(scope)
        file_groups = [group for group in factories for _ in group.file_names]
        file_paths = [path for group in factories for path in group.paths]
        pairing = pair_files(
            [self.images.stems[index] for index in image_indices],
            [stem for group in factories for stem in group.stems],
            by_time=key == "depth" or key in AUXILIARY_MODALITIES,
        )

        for image_position, file_position in pairing.matches.items():
            group = file_groups[file_position]
            source = factories[group](file_paths[file_position])
            _add_match(matches, image_indices[image_position], FileMatch(source, group))
        for image_positions, file_positions in pairing.conflicts:
            conflicting_images = [image_indices[position] for position in image_positions]
            conflicting_paths = [file_paths[position] for position in file_positions]
            self._report_name_conflict(conflicting_images, conflicting_paths, scope.split)

        unmatched_paths = [file_paths[position] for position in pairing.unmatched]
        annotation_format = next(iter(factories)).annotation_format
        if pairing.matches and isinstance(annotation_format, PerImageFormat):  # omit files such as notes.txt
            unmatched_paths = list(filter(annotation_format.is_annotation_file, unmatched_paths))
        return _UnmatchedFiles(unmatched_paths, scope.split, image_indices)

    def _report_name_conflict(self, image_indices: list[int], paths: list[str], split: str | None) -> None:
        """Report a name that several images or several files share."""
        if len(image_indices) == 1:
            problem = f"and {paths[1]} could both belong to {self.images.paths[image_indices[0]]}."
            fix = "Move one of them out of the dataset."
        else:
            problem = f"could belong to {self.images.describe_candidates(image_indices)}."
            fix = "Give it the name and the directory structure of its image. Do not export augmented copies."
            patterns = list_patterns(self.images.groups[index] for index in image_indices)
            if len(patterns) > 1:
                choices = format_config_choices(self.config_file, "images", [[pattern] for pattern in patterns])
                fix += f" If the images are from two cameras, select one. {choices}"
        self.diagnostics.add_error(paths[0], problem, fix, split)

    def _report_unmatched_files[T](self, key: ConfigKey, unmatched: _UnmatchedFiles, matches: Matches[T]) -> None:
        """Report a warning if the files are surplus or from dropped frames, and otherwise an error."""
        add_for_files = self.diagnostics.add_for_files
        split = unmatched.split
        missing_indices = [index for index in unmatched.scope_image_indices if index not in matches]
        missing_paths = [self.images.paths[index] for index in missing_indices]
        problem = "has no image with the same name."
        if key == "depth":
            problem = "has no image with the same name or timestamp."
        max_dropped_count = _MAX_DROPPED_FRAME_FRACTION * len(unmatched.scope_image_indices)

        if matches and not missing_indices:
            fix = "Such files are skipped. Add their images, or remove them."
            add_for_files("warning", unmatched.paths, problem, fix, split)
        elif matches and key == "depth" and len(missing_indices) <= max_dropped_count:
            self.excluded_images.update(missing_indices)
            fix = (
                "Both are skipped. To train on such an image, give its depth file the same name, "
                "or remove the unmatched depth files."
            )
            add_for_files("warning", unmatched.paths, problem, fix, split)
            add_for_files("warning", missing_paths, "has no depth file with the same name or timestamp.", fix, split)
        elif candidates := self._find_images_with_numbers(unmatched.paths[0], missing_indices):
            problem = f"matches several images by its number: {self.images.describe_candidates(candidates)}."
            fix = self._format_variant_fix(key, unmatched.paths[0], candidates[0])
            add_for_files("error", unmatched.paths, problem, fix, split)
        else:
            fix = self._format_renaming_fix(key, get_suffix(unmatched.paths[0]), has_matches=bool(matches))
            # If nothing has matched, the error applies regardless of the splits in use.
            add_for_files("error", unmatched.paths, problem, fix, split if matches else None)
            add_for_files("error", missing_paths, f"has no {key}, while those files are unmatched.", fix, split)

    def _find_images_with_numbers(self, path: str, image_indices: list[int]) -> list[int]:
        """Return those of `image_indices` whose names have the numbers of `path`, if there are several."""
        numbers = extract_numbers(Path(path).stem)
        candidates = [index for index in image_indices if extract_numbers(self.images.stems[index]) == numbers]
        return candidates if numbers and len(candidates) > 1 else []

    def _format_variant_fix(self, key: ConfigKey, path: str, image_index: int) -> str:
        """Return the fix for frames with several images: patterns for the one at `image_index`, and for `path`."""
        image_pattern = build_name_pattern(self.images.paths[image_index], self.root)
        file_pattern = build_name_pattern(path, self.root)
        return (
            f"Select one image for each frame in {self.config_file.path}, and likewise its other files, as in:\n"
            f"images: {image_pattern}\n{key}: {file_pattern}"
        )

    def _format_renaming_fix(self, key: ConfigKey, suffix: str, *, has_matches: bool) -> str:
        """Return the fix for files of `key` that match no image. `has_matches` is whether any other file matched."""
        fix = (
            f"Give each file the name of its image, or remove it. Or give a name pattern in {self.config_file.path}, "
            f'as in `{key}: "DIRECTORY/{{name}}_suffix{suffix}"`. '
            "Numbers that start at 0 on one side and at 1 on the other are not paired."
        )
        if not has_matches:
            fix += ' If there are two cameras, select one, as in `images: "left*.png"`.'
            fix += f" If the files are not {key}, write `{key}: none`."
        return fix

    def _match_listed_images(
        self, group: FileGroup, annotation_format: MultiImageFormat, matches: Matches[AnnotationSource]
    ) -> None:
        """Add the images that the group's one file lists to `matches`."""
        path = group.first_path
        split = group.path_info.split
        annotation_index = annotation_format.read_index(path)
        results = self.images.resolve_paths(annotation_index.image_paths, group.directory, split)

        duplicate_fix = "Give each image one entry, with a path that includes its directory."
        matched_indices = set()
        missing_paths = []
        for image_path, source, image_indices in zip(
            annotation_index.image_paths, annotation_index.sources, results, strict=True
        ):
            if not image_indices:
                missing_paths.append(image_path)
            elif len(image_indices) > 1:
                problem = f"lists {image_path}, which may be {self.images.describe_candidates(image_indices)}."
                self.diagnostics.add_error(path, problem, duplicate_fix, split)
            elif image_indices[0] in matched_indices:
                self.diagnostics.add_error(path, f"lists {image_path} twice.", duplicate_fix, split)
            else:
                matched_indices.add(image_indices[0])
                _add_match(matches, image_indices[0], FileMatch(source, group))

        if missing_paths:
            self._report_missing_images(group, missing_paths)
        for problem, fix in annotation_index.warnings:
            self.diagnostics.add_warning(path, problem, fix, split)

    def _report_missing_images(self, group: FileGroup, listed_paths: list[str]) -> None:
        """Report the paths in the group's one file that refer to no image in its split."""
        results = self.images.resolve_paths(listed_paths, group.directory, split=None)
        for listed_path, image_indices in zip(listed_paths, results, strict=True):
            fix = "Add the images, or correct their paths in the file."
            if image_indices:
                actual_path = self.images.paths[image_indices[0]]
                problem = f"lists {listed_path}, which is only in the directory of another split, as {actual_path}."
                fix += " To let the annotation files define the splits, remove the splits from the directory names."
            else:
                problem = f"lists {listed_path}, which is not among the images."
            self.diagnostics.add_error(group.first_path, problem, fix, group.path_info.split)


def _add_match[T](matches: Matches[T], image_index: int, match: FileMatch[T]) -> None:
    matches[image_index] = (*matches.get(image_index, ()), match)

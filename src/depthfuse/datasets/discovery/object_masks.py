"""Part of step 4 of discovery: recognize masks of single objects, whose numbers are not those of frames."""

from collections import defaultdict

from depthfuse.datasets.config import DatasetConfigFile
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.file_groups import FileGroup
from depthfuse.datasets.discovery.image_index import ImageIndex
from depthfuse.io.file_pairing import get_frame_key, pair_files


def exclude_object_masks(
    groups: list[FileGroup], images: ImageIndex, config_file: DatasetConfigFile, diagnostics: Diagnostics
) -> list[FileGroup]:
    """Return `groups` without the directories that are named after an image, as SAM's are, and report those."""
    groups_by_scope = defaultdict(list)
    for group in groups:
        scope = images.find_scope(group.path_info)
        if scope.sequence_id != group.path_info.sequence_id:  # a sequence with its own images is no such directory
            groups_by_scope[scope].append(group)

    object_groups: set[FileGroup] = set()
    for scope, scope_groups in groups_by_scope.items():
        stems = [images.stems[index] for index in images.list_in_scope(scope)]
        image_keys = set(map(get_frame_key, stems))
        candidates = [group for group in scope_groups if get_frame_key(group.directory.parts[-1]) in image_keys]
        # masks/1/ may be one batch of the masks of 1.jpg to 100.jpg.
        is_batch = len(candidates) == 1 and pair_files(stems, candidates[0].stems, by_number=False).matches
        if not is_batch:
            object_groups.update(candidates)

    problem = "is named after an image, so its files appear to be masks of single objects, which have no classes."
    fix = (
        "Merge each image's masks into one mask of class ids, or export them as COCO. "
        f"To ignore them, write `masks: none` in {config_file.path}."
    )
    diagnostics.add_for_files(
        "error", [group.directory.path for group in groups if group in object_groups], problem, fix
    )
    return [group for group in groups if group not in object_groups]

"""The records that step 4 of discovery produces: the files that belong to each image."""

from dataclasses import dataclass
from typing import NamedTuple

from depthfuse.datasets.annotations.base import AnnotationSource
from depthfuse.datasets.discovery.file_groups import FileGroup


class FileMatch[T](NamedTuple):
    """A file that belongs to an image. `source` is its path, or the annotations within it."""

    source: T
    group: FileGroup


# By image index. After conflicts are resolved, an image has several matches only if they are for different splits.
type Matches[T] = dict[int, tuple[FileMatch[T], ...]]


@dataclass(frozen=True)
class DatasetMatches:
    """The matches of every kind of file."""

    depth: Matches[str]
    masks: Matches[str]
    annotations: Matches[AnnotationSource]
    instances: Matches[str]
    auxiliary_inputs: Matches[str]
    excluded_images: set[int]  # the indices of the images that become no sample

"""The interface between dataset discovery and an annotation format.

A format subclasses `PerImageFormat` or `MultiImageFormat`, and has an instance in `formats.ANNOTATION_FORMATS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from depthfuse.datasets.annotations.base import AnnotationSource
from depthfuse.datasets.annotations.format_detection import DetectionContext


class AnnotationFormat(ABC):
    """A file format of annotations, and the rule that recognizes its files."""

    name: ClassVar[str]  # in the dataset's `layout`
    display_name: ClassVar[str]  # in messages that list the formats
    suffix: ClassVar[str]  # in lower case, with the dot
    uses_class_list: ClassVar[bool] = False  # the files have class ids only, and a separate list names them

    @abstractmethod
    def select_files(self, file_names: list[str], context: DetectionContext) -> list[str]:
        """Return those of one directory's `file_names` that are in this format.

        `file_names` all have this format's suffix. Select corrupt files too, so that the reader reports them.
        """


@dataclass(frozen=True, slots=True)
class ReaderOptions:
    """The dataset-level settings that are required to read a per-image annotation file."""

    class_names: Mapping[int, str] | None = None  # by class id; only for a format that `uses_class_list`
    keypoint_shape: Sequence[int] | None = None  # `kpt_shape`: the number of keypoints, and of values for each


class PerImageFormat(AnnotationFormat):
    """A format with one file for each image, which is matched to the image by its name."""

    @abstractmethod
    def create_source(self, path: str, options: ReaderOptions) -> AnnotationSource:
        """Return the source for the file at `path`, without reading the file."""

    def validate_files(self, paths: Sequence[str], options: ReaderOptions) -> None:
        """Raise FileError if the files of one directory are ambiguous in a way that no single file reveals."""

    def is_annotation_file(self, path: str) -> bool:
        """Return whether a selected file that matches no image holds annotations, and so must be reported."""
        return True


@dataclass(frozen=True, slots=True)
class AnnotationIndex:
    """The images that one annotation file lists."""

    image_paths: Sequence[str]  # as written in the file
    sources: Sequence[AnnotationSource]  # one for each of `image_paths`
    warnings: Sequence[tuple[str, str]] = ()  # each is a problem and its fix


class MultiImageFormat(AnnotationFormat):
    """A format in which one file lists many images. The file's name may state their split."""

    @abstractmethod
    def read_index(self, path: str) -> AnnotationIndex:
        """Return the images that the file at `path` lists. Raise FileError if it is invalid."""

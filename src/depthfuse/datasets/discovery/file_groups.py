"""The records that step 2 of discovery produces: a dataset's files, grouped by directory and by purpose."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from depthfuse.datasets.annotations.interface import AnnotationFormat
from depthfuse.datasets.discovery.path_parser import PathInfo
from depthfuse.io.directory_scan import Directory
from depthfuse.io.file_pairing import get_stem

# The keys in dataset.yaml that select files.
ConfigKey = Literal["images", "depth", "infrared", "flow", "masks", "annotations", "instances"]


@dataclass(frozen=True, eq=False)
class FileGroup:
    """Files in one directory that have the same purpose."""

    directory: Directory
    path_info: PathInfo
    file_names: list[str]
    pattern: str  # a pattern for dataset.yaml that matches these files and their equivalents in the other splits
    annotation_format: AnnotationFormat | None = None
    captured_stems: list[str] | None = None  # set if a file pattern in dataset.yaml matched them: each file's {name}

    @property
    def paths(self) -> list[str]:
        """The path of each file."""
        return [self.directory.get_file_path(name) for name in self.file_names]

    @property
    def first_path(self) -> str:
        """The path of the first file, which represents the group in messages."""
        return self.directory.get_file_path(self.file_names[0])

    @property
    def stems(self) -> list[str]:
        """The name by which each file is paired."""
        return self.captured_stems or [get_stem(name) for name in self.file_names]


GroupsByKey = defaultdict[ConfigKey, list[FileGroup]]


@dataclass(frozen=True)
class MetadataFile:
    """A file that describes the dataset and not one frame."""

    directory: Directory
    name: str

    @property
    def path(self) -> str:
        """The file's path."""
        return self.directory.get_file_path(self.name)


@dataclass(frozen=True)
class SplitList(MetadataFile):
    """A file such as train.txt, which lists the images of one split."""

    split: str


@dataclass
class FileIndex:
    """All classified files of a dataset."""

    # The files that are used.
    groups: GroupsByKey = field(default_factory=lambda: defaultdict(list))
    # Files that are not used, because only their pixels suggest the key and their names do not.
    ambiguous_groups: GroupsByKey = field(default_factory=lambda: defaultdict(list))
    # Mask previews and instance masks. They are reported only if the dataset has no other annotations.
    ignored_mask_groups: list[FileGroup] = field(default_factory=list)
    # Files that appear to belong to the key, in a format that cannot be read.
    unsupported_paths: defaultdict[ConfigKey, list[str]] = field(default_factory=lambda: defaultdict(list))
    split_lists: list[SplitList] = field(default_factory=list)
    class_lists: list[MetadataFile] = field(default_factory=list)
    config_files: list[MetadataFile] = field(default_factory=list)  # the YAML files in subdirectories
    camera_files: list[MetadataFile] = field(default_factory=list)

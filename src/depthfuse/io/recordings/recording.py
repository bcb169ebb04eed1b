"""`Recording`: the topics and the deserialized messages of all files of a recording."""

from collections import Counter
from collections.abc import Collection, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from depthfuse.errors import FileError
from depthfuse.io.recordings.containers import ZSTD_MAGIC, open_storage
from depthfuse.io.recordings.paths import is_later_split, list_recording_files
from depthfuse.io.recordings.scanning import MAX_RECORD_SIZE
from depthfuse.io.recordings.storage import RawMessage, Storage, Topic

TF_TYPES = ("tf2_msgs/msg/TFMessage", "tf/msg/tfMessage")
EXTRINSICS_TYPES = ("realsense2_camera_msgs/msg/Extrinsics", "realsense2_camera/msg/Extrinsics")

_EXTRINSICS_DEFINITION = "float64[9] rotation\nfloat64[3] translation"
_ROS1_DEFINITIONS = {
    **dict.fromkeys(TF_TYPES, "geometry_msgs/TransformStamped[] transforms"),
    **dict.fromkeys(EXTRINSICS_TYPES, f"std_msgs/Header header\n{_EXTRINSICS_DEFINITION}"),
}
_ROS2_DEFINITIONS = {EXTRINSICS_TYPES[0]: _EXTRINSICS_DEFINITION}


class Message(NamedTuple):
    """A deserialized message. Its arrays are views of its own bytes, so it outlives the recording."""

    topic: Topic
    log_time_ns: int
    fields: Any


class Recording:
    """An open recording. Reading continues past damage where it can, and `problem` then describes the damage."""

    def __init__(self, path: Path, storages: dict[Path, Storage], problem: str | None) -> None:
        self.path = path
        self.problem = problem  # a predicate whose subject is `path`; None for an intact recording
        self.message_counts: Counter[Topic] = sum((item.message_counts for item in storages.values()), Counter())
        self._storages = storages
        for file_path, storage in storages.items():
            if storage.is_truncated:
                self._report_damage(file_path, "is truncated, or was not closed by its recorder")

    def list_topics(self, message_types: Collection[str]) -> list[Topic]:
        """Return the sorted topics that have messages of one of `message_types`."""
        return sorted(topic for topic in self.message_counts if topic.message_type in message_types)

    def read_messages(self, topics: Collection[Topic]) -> Iterator[Message]:
        """Yield the messages of `topics` in the order in which they were recorded."""
        for file_path in self._storages:
            yield from self._read_file_messages(file_path, topics)

    def read_first_message(self, topic: Topic) -> Any | None:
        """Return the fields of the first valid message of `topic`, or None."""
        return next(self.read_first_messages(topic), None)

    def read_first_messages(self, topic: Topic) -> Iterator[Any]:
        """Yield the fields of the first valid message of `topic` in each file that has one."""
        for file_path in self._storages:
            if message := next(self._read_file_messages(file_path, [topic]), None):
                yield message.fields

    def add_split_fix(self, fix: str) -> str:
        """Return `fix` for a missing transform, preceded by the usual cause if `path` is a later file of a bag."""
        if not is_later_split(self.path):
            return fix
        return f"Only the first file of a split bag has /tf_static, so give a directory with all of its files. {fix}"

    def _read_file_messages(self, file_path: Path, topics: Collection[Topic]) -> Iterator[Message]:
        storage = self._storages[file_path]
        if not (stored_topics := {topic for topic in topics if storage.message_counts[topic]}):
            return
        # The libraries raise many types of exceptions for corrupt data.
        try:
            for raw_message in storage.read_messages(stored_topics):
                try:
                    fields = _deserialize(raw_message)
                except Exception:
                    self._report_damage(file_path, f"has a corrupt message on {raw_message.topic.name}")
                else:
                    yield Message(raw_message.topic, raw_message.log_time_ns, fields)
        except Exception as error:
            self._report_damage(file_path, f"is corrupt ({str(error).rstrip('.') or type(error).__name__})")

    def _report_damage(self, file_path: Path, predicate: str) -> None:
        if self.problem is None:
            self.problem = predicate if file_path == self.path else f"has a file, {file_path.name}, that {predicate}"


@contextmanager
def open_recording(path: Path) -> Iterator[Recording]:
    """Yield the recording in a file or a directory. Raise FileError if none of its files can be read."""
    file_paths, problem = list_recording_files(path)
    with ExitStack() as stack:
        storages = {}
        errors = []
        for file_path in file_paths:
            try:
                storages[file_path] = open_storage(file_path, stack)
            except FileError as error:
                errors.append(error)
        if not storages:
            raise errors[0]
        if errors:
            problem = f"has a file, {Path(errors[0].file).name}, that {errors[0].problem.rstrip('.')}"
        yield Recording(path, storages, problem)


def _deserialize(message: RawMessage) -> Any:
    """Return the fields of a message. The standard definitions are used, because old recordings contain none."""
    content = message.content
    typestore = get_standard_typestore(message.topic.is_ros1)
    if message.topic.is_ros1:
        # `deserialize_ros1` rejects trailing bytes, and the RealSense SDK appends a field to images.
        definition = typestore.get_msgdef(message.topic.message_type)
        return definition.deserialize_ros1(content, 0, definition.cls, typestore)[0]
    if content.startswith(ZSTD_MAGIC):  # ROS 2's compression mode "message"
        content = zstd.ZstdDecompressor().decompress(content, MAX_RECORD_SIZE)
    return typestore.deserialize_cdr(memoryview(content), message.topic.message_type)


@cache
def get_standard_typestore(is_ros1: bool) -> Typestore:
    """Return the definitions of all message types that are read."""
    typestore = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    for message_type, definition in (_ROS1_DEFINITIONS if is_ros1 else _ROS2_DEFINITIONS).items():
        typestore.register(get_types_from_msg(definition, message_type))
    return typestore

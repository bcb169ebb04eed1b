"""Opens one file of a recording, in the format that its first bytes identify."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from compression import zstd
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from rosbags.rosbag1 import Reader as Ros1Reader
from rosbags.rosbag2.storage_mcap import McapReader

from depthfuse.errors import FileError
from depthfuse.io.recordings.scanning import MCAP_MAGIC, ROS1_MAGIC, scan_mcap, scan_ros1_bag
from depthfuse.io.recordings.sqlite import SQLITE_MAGIC, open_sqlite
from depthfuse.io.recordings.storage import RawMessage, Storage, Topic

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"

_GIT_LFS_MAGIC = b"version https:"


def open_storage(path: Path, stack: ExitStack) -> Storage:
    """Open the file at `path` until `stack` closes. Raise FileError if it is no recording, or has no readable part."""
    try:
        with path.open("rb") as file:
            magic = file.read(len(SQLITE_MAGIC))
    except OSError as error:
        raise FileError(path, f"cannot be read ({error.strerror}).", "Check its permissions.") from None
    if not magic.startswith(ZSTD_MAGIC):
        return _open_uncompressed(path, magic, path, stack)
    # ROS 2 compresses whole files, and their readers have to seek.
    temporary_path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="depthfuse-")), path.stem)
    is_complete = _decompress_file(path, temporary_path)
    with temporary_path.open("rb") as file:
        storage = _open_uncompressed(temporary_path, file.read(len(SQLITE_MAGIC)), path, stack)
    return storage._replace(is_truncated=storage.is_truncated or not is_complete)


def _open_uncompressed(path: Path, magic: bytes, name: Path, stack: ExitStack) -> Storage:
    """Open a file that starts with `magic`. `name` is the subject of errors."""
    if magic.startswith(ROS1_MAGIC):
        return _open_indexed(Ros1Reader(path), stack) or _open_scanned(path, scan_ros1_bag, is_index_required=True)
    if magic.startswith(MCAP_MAGIC):
        return _open_indexed(McapReader(path), stack) or _open_scanned(path, scan_mcap, is_index_required=False)
    if magic == SQLITE_MAGIC:
        try:
            return stack.enter_context(open_sqlite(path))
        except Exception as error:
            problem = f"is truncated or corrupt, or is a database other than a ROS 2 bag ({error})."
            raise FileError(name, problem, "Copy the recording again.") from None
    if magic.startswith(_GIT_LFS_MAGIC):
        raise FileError(name, "is a Git LFS pointer, and not the recording itself.", "Run `git lfs pull`.")
    problem = "is not a ROS 1 bag of version 2.0, an SQLite database or an MCAP file." if magic else "is empty."
    raise FileError(name, problem, "Check that it was recorded and copied completely.")


def _open_indexed(reader: Ros1Reader | McapReader, stack: ExitStack) -> Storage | None:
    """Open a file through its index, or return None if it has no valid one."""
    try:
        reader.open()
    except Exception:  # rosbags raises many types for corrupt data
        return None
    stack.enter_context(closing(reader))
    if isinstance(reader, McapReader) and not any(chunk.channel_count for chunk in reader.chunks):
        return None
    is_ros1 = isinstance(reader, Ros1Reader)
    topics = {item.id: Topic(item.topic, item.msgtype, is_ros1) for item in reader.connections}
    message_counts: Counter[Topic] = Counter()
    for connection in reader.connections:
        message_counts[topics[connection.id]] += connection.msgcount

    def read_messages(selected_topics: Collection[Topic]) -> Iterator[RawMessage]:
        connections = [item for item in reader.connections if topics[item.id] in selected_topics]
        for connection, log_time_ns, content in reader.messages(connections):
            yield RawMessage(topics[connection.id], log_time_ns, content)

    return Storage(message_counts, read_messages)


def _open_scanned(path: Path, scan: Callable[[BinaryIO], Iterator[RawMessage]], *, is_index_required: bool) -> Storage:
    """Count the messages of a file up to its first incomplete record."""
    message_counts: Counter[Topic] = Counter()
    is_truncated = True
    with path.open("rb") as file, suppress(Exception):
        for message in scan(file):
            message_counts[message.topic] += 1
        is_truncated = is_index_required

    def read_messages(selected_topics: Collection[Topic]) -> Iterator[RawMessage]:
        with path.open("rb") as file:
            messages = (message for message in scan(file) if message.topic in selected_topics)
            yield from islice(messages, sum(message_counts[topic] for topic in selected_topics))

    return Storage(message_counts, read_messages, is_truncated)


def _decompress_file(path: Path, output_path: Path) -> bool:
    """Decompress as much of a Zstandard file as is valid, and return whether that is all of it."""
    try:
        with zstd.open(path) as source, output_path.open("wb") as output:
            while block := source.read1():
                output.write(block)
    except EOFError, zstd.ZstdError:
        return False
    except OSError as error:
        problem = f"cannot be decompressed into {output_path.parent} ({error.strerror})."
        raise FileError(path, problem, "Set TMPDIR to a directory with enough space.") from None
    return True

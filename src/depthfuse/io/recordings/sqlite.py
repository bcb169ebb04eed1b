"""Reads a .db3 file. rosbags ignores the write-ahead log of a killed recorder, and rejects a truncated file."""

import os
import sqlite3
import struct
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from depthfuse.io.recordings.storage import RawMessage, Storage, Topic

SQLITE_MAGIC = b"SQLite format 3\0"

_HEADER = struct.Struct(">16xH10xI")  # the page size and the number of pages
_UNLOCKED_VFS = "win32-none" if os.name == "nt" else "unix-none"


@contextmanager
def open_sqlite(path: Path) -> Iterator[Storage]:
    """Yield the content of a .db3 file. No file is created, changed or locked."""
    log_path = Path(f"{path.resolve()}-wal")
    has_log = log_path.is_file() and log_path.stat().st_size > 0
    # Without locks and in exclusive mode, SQLite keeps the log's index in memory, and not in a -shm file.
    parameters = f"mode=ro&vfs={_UNLOCKED_VFS}" if has_log else "immutable=1"
    uri = f"{path.resolve().as_uri()}?{parameters}"
    with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
        database.execute("PRAGMA writable_schema = ON")  # accepts a file that is shorter than its header states
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        rows = database.execute("SELECT id, name, type FROM topics")
        topics = {int(topic_id): Topic(str(name), str(type_name), False) for topic_id, name, type_name in rows}
        is_damaged = not has_log and _is_shorter_than_stated(path)
        try:
            counts = dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY topic_id"))
        except sqlite3.DatabaseError:
            is_damaged = True
        last_id = None
        if is_damaged:
            counts, last_id = _count_readable_messages(database)
        message_counts: Counter[Topic] = Counter()
        for topic_id, topic in topics.items():
            message_counts[topic] += counts.get(topic_id, 0)
        yield Storage(message_counts, partial(_read_messages, database, topics, last_id), is_damaged)


def _is_shorter_than_stated(path: Path) -> bool:
    with path.open("rb") as file:
        page_size, page_count = _HEADER.unpack(file.read(_HEADER.size))
    return path.stat().st_size < page_count * (65536 if page_size == 1 else page_size)


def _count_readable_messages(database: sqlite3.Connection) -> tuple[dict[int, int], int]:
    """Return the number of messages by topic id before the damage, and the id of the last of them.

    The last readable message is excluded, because SQLite pads an incomplete page with zeros.
    """
    counts: Counter[int] = Counter()
    last_id = 0
    previous_row = None
    with suppress(sqlite3.DatabaseError):
        for row in database.execute("SELECT id, topic_id, data FROM messages ORDER BY id"):
            if None in row:
                break
            if previous_row is not None:
                last_id, topic_id, _ = previous_row
                counts[topic_id] += 1
            previous_row = row
    return counts, last_id


def _read_messages(
    database: sqlite3.Connection, topics: dict[int, Topic], last_id: int | None, selected_topics: Collection[Topic]
) -> Iterator[RawMessage]:
    """Yield messages in order of time. For a damaged file, whose index is unreliable, yield those up to `last_id`."""
    topic_ids = ",".join(str(topic_id) for topic_id, topic in topics.items() if topic in selected_topics)
    selection = "ORDER BY timestamp, id" if last_id is None else f"AND id <= {last_id} ORDER BY id"
    # The data is selected separately, so that SQLite never has to sort it.
    rows = database.execute(f"SELECT id, topic_id, timestamp FROM messages WHERE topic_id IN ({topic_ids}) {selection}")
    for message_id, topic_id, log_time_ns in rows:
        [content] = database.execute("SELECT data FROM messages WHERE id = ?", [message_id]).fetchone()
        yield RawMessage(topics[topic_id], int(log_time_ns), content)

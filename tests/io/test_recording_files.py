"""The file formats of recordings: intact, compressed, split and truncated."""

import shutil
import sqlite3
import struct
import tracemalloc
from compression import zstd
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from bag_writers import create_rgbd_entries, serialize_entry, write_bag, write_rgbd_recording
from mcap.writer import CompressionType, IndexType, Writer
from recording_support import CAMERA, create_frame, create_frames, list_equal_pairs, read_index_pairs, read_inputs

from depthfuse.errors import FileError
from depthfuse.inference.sources.opening import open_source
from depthfuse.io.recordings.paths import is_recording
from depthfuse.options.groups import RecordingOptions

FRAME_COUNT = 30
ENTRIES = list(create_rgbd_entries(create_frames(FRAME_COUNT), CAMERA))
ALL_PAIRS = list_equal_pairs(FRAME_COUNT)


def write_reference_mcap(path, is_ros1=False, **options):
    """Write `ENTRIES` with the MCAP project's own writer."""
    with Path(path).open("wb") as file:
        writer = Writer(file, **options)
        writer.start("ros1" if is_ros1 else "ros2")
        channels = {}
        for entry in ENTRIES:
            if entry.topic not in channels:
                type_name = entry.message_type.replace("/msg/", "/") if is_ros1 else entry.message_type
                schema_id = writer.register_schema(type_name, "ros1msg" if is_ros1 else "ros2msg", b"")
                channels[entry.topic] = writer.register_channel(entry.topic, "ros1" if is_ros1 else "cdr", schema_id)
            writer.add_message(channels[entry.topic], entry.log_time_ns, serialize_entry(entry, is_ros1), 0)
        writer.finish()
    return Path(path)


def write_split_bag(file_count=12):
    """Write a ROS 2 bag of `file_count` files with two frames each."""
    Path("split").mkdir()
    names = [f"split_{index}.mcap" for index in range(file_count)]
    for index, name in enumerate(names):
        write_bag(Path("split", name), ENTRIES[8 * index : 8 * index + 8])
    Path("split/metadata.yaml").write_text(yaml.dump({"rosbag2_bagfile_information": {"relative_file_paths": names}}))
    return Path("split")


def truncate_file(path, fraction):
    path.write_bytes(path.read_bytes()[: round(fraction * path.stat().st_size)])


def read_directory(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


@pytest.mark.parametrize(
    ("name", "compression"),
    [
        *(("a.bag", compression) for compression in (None, "BZ2", "LZ4")),
        *(("directory", compression) for compression in (None, "FILE", "MESSAGE")),
        ("a.db3", None),
        ("a.mcap", None),
        ("a.mcap", "STORAGE"),
    ],
)
def test_intact_recording_gives_all_frames(name, compression):
    assert read_index_pairs(write_bag(Path(name), ENTRIES, compression)) == ALL_PAIRS


@pytest.mark.parametrize(
    "options",
    [
        {"compression": CompressionType.LZ4, "chunk_size": 20_000},
        {"use_chunking": False},
        {"index_types": IndexType.NONE, "use_statistics": False, "repeat_channels": False, "repeat_schemas": False},
        {"index_types": IndexType.CHUNK},
        {"is_ros1": True},
    ],
    ids=["lz4", "no chunks", "no summary", "no message index", "ROS 1"],
)
def test_mcap_of_the_reference_writer_is_complete(options):
    inputs = read_inputs(write_reference_mcap("a.mcap", **options))
    assert [item.frame_index for item in inputs] == list(range(FRAME_COUNT))


def test_db3_without_message_definitions_is_read():
    path = write_bag(Path("a.db3"), ENTRIES)
    with closing(sqlite3.connect(path)) as database:
        database.executescript("DROP TABLE message_definitions; DROP TABLE schema; DROP TABLE metadata")
    assert read_index_pairs(path) == ALL_PAIRS


@pytest.mark.parametrize("suffix", [".bag", ".db3", ".mcap"])
def test_topics_that_were_written_one_after_another_are_interleaved(suffix):
    entries = sorted(create_rgbd_entries(create_frames(100)), key=lambda entry: entry.topic)
    assert read_index_pairs(write_bag(Path(f"a{suffix}"), entries)) == list_equal_pairs(100)


def test_path_with_uri_characters_is_read():
    path = write_bag(Path("a.db3"), ENTRIES).rename("take #1 50%?.db3")
    assert read_index_pairs(path) == ALL_PAIRS


def test_split_files_are_read_in_order():
    assert read_index_pairs(write_split_bag()) == list_equal_pairs(24)


def test_split_files_without_metadata_are_read_in_numeric_order():
    (write_split_bag() / "metadata.yaml").unlink()
    assert read_index_pairs("split") == list_equal_pairs(24)


@pytest.mark.parametrize(
    ("name", "message"), [("metadata.yaml", "no valid metadata"), ("split_1.mcap", "lacks split_1")]
)
def test_missing_file_is_reported_after_the_frames(name, message):
    (write_split_bag(3) / name).unlink()
    assert message in read_inputs("split")[-1].error_message


def test_empty_last_file_does_not_lose_the_others():
    (write_split_bag(3) / "split_2.mcap").write_bytes(b"")
    assert read_index_pairs("split") == list_equal_pairs(4)


@pytest.fixture(params=["a.bag", "lz4.bag", "a.db3", "a.mcap", "zstd.mcap", "a.db3.zstd"])
def truncated_path(request):
    """Return a recording whose last quarter is missing."""
    path = Path(request.param)
    if path.name == "zstd.mcap":
        write_reference_mcap(path, chunk_size=20_000)
    elif path.suffix == ".zstd":
        path.write_bytes(zstd.compress(write_bag(Path("a.db3"), ENTRIES).read_bytes()))
    else:
        write_bag(path, ENTRIES, "LZ4" if path.stem == "lz4" else None)
    truncate_file(path, 0.75)
    return path


def test_truncated_recording_gives_the_frames_before_the_end(truncated_path):
    assert read_index_pairs(truncated_path)[:14] == ALL_PAIRS[:14]


def test_truncated_recording_ends_with_an_error(truncated_path):
    assert "is truncated" in read_inputs(truncated_path)[-1].error_message


def test_db3_that_ends_within_a_page_gives_only_correct_frames():
    path = write_bag(Path("a.db3"), ENTRIES[:40])
    content = path.read_bytes()
    color_indices = set()
    for missing_size in range(30_000, 60_000, 2_500):
        path.write_bytes(content[:-missing_size])
        color_indices.add(tuple(color_index for color_index, _ in read_index_pairs(path)[:4]))
    assert color_indices == {(0, 1, 2, 3)}


def test_bag_of_a_killed_recorder_gives_the_frames_of_its_open_chunk():
    content = bytearray(write_bag(Path("a.bag"), ENTRIES).read_bytes())
    index_offset = content.index(b"index_pos=") + len("index_pos=")
    content[index_offset : index_offset + 8] = bytes(8)
    chunk_offset = content.index(b"compression=none", 4096)
    size_offset = content.index(b"size=", chunk_offset) + len("size=")  # it is followed by the length of the data
    [chunk_size] = struct.unpack_from("<I", content, size_offset)
    content[size_offset : size_offset + 8] = bytes(8)
    Path("a.bag.active").write_bytes(content[: size_offset + 8 + chunk_size - 100])
    assert read_index_pairs("a.bag.active") == [*ALL_PAIRS[:-1], (FRAME_COUNT - 1, None)]


@pytest.fixture
def directory_with_log():
    """Return a copy of a .db3 whose last 15 frames are only in its write-ahead log, as after a kill."""
    Path("live").mkdir()
    path = write_bag(Path("live/a_0.db3"), ENTRIES)
    with closing(sqlite3.connect(path, autocommit=True)) as database:
        rows = database.execute("SELECT * FROM messages WHERE id > 60").fetchall()
        database.executescript("DELETE FROM messages WHERE id > 60; PRAGMA journal_mode = WAL")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        return shutil.copytree("live", Path("killed"), ignore=shutil.ignore_patterns("*-shm"))


def test_messages_in_the_write_ahead_log_are_read(directory_with_log):
    assert read_index_pairs(directory_with_log) == ALL_PAIRS


def test_reading_changes_and_creates_no_file(directory_with_log):
    expected_files = read_directory(directory_with_log)
    read_inputs(directory_with_log)
    assert read_directory(directory_with_log) == expected_files


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xff\xd8\xff" + bytes(99), "is not a ROS 1 bag"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"SQLite format 3\0" + bytes(99), "is truncated or corrupt"),
        (b"#ROSBAG V2.0\n\xff\xff\xff\xff", "is truncated"),
    ],
)
def test_invalid_file_is_explained(content, message):
    Path("a.bag").write_bytes(content)
    with pytest.raises(FileError, match=message):
        read_inputs("a.bag")


def test_directory_of_unrelated_recordings_is_rejected(tmp_path):
    for name in ("hall.mcap", "kitchen.mcap"):
        write_bag(Path(name), ENTRIES[:4])
    with pytest.raises(FileError, match="contains 2 recordings"):
        read_inputs(tmp_path)


def test_directory_of_images_beside_their_recording_is_no_recording(tmp_path):
    for name in ("a.bag", "0.png"):
        Path(name).touch()
    assert not is_recording(tmp_path)


@pytest.mark.parametrize("has_depth_gap", [False, True])
def test_memory_does_not_grow_with_the_number_of_frames(has_depth_gap):
    peak_sizes = []
    for frame_count in (80, 320):
        frames = map(create_frame, range(frame_count))
        frames = [(rgb, None if has_depth_gap and index > 2 else depth) for index, (rgb, depth) in enumerate(frames)]
        path = write_rgbd_recording(Path(f"{frame_count}.db3"), frames)
        with open_source(path, RecordingOptions()) as source:
            tracemalloc.start()
            sum(1 for _ in source.frames)
            peak_sizes.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peak_sizes[1] < 1.5 * peak_sizes[0]

"""Reads ROS 1 bags and MCAP files sequentially. rosbags requires their index, which a truncated file lacks.

The formats are specified at wiki.ros.org/Bags/Format/2.0 and mcap.dev/spec. Each scanner raises an exception at the
first incomplete record, after the messages before it, including those in an incomplete chunk.
"""

import bz2
import struct
from collections.abc import Callable, Iterator
from compression import zstd
from io import BytesIO
from typing import Any, BinaryIO

from lz4.frame import LZ4FrameDecompressor
from rosbags.rosbag1.reader import Header, RecordType, normalize, read_uint32
from rosbags.typesys.msg import normalize_msgtype

from depthfuse.io.recordings.storage import RawMessage, Topic

ROS1_MAGIC = b"#ROSBAG V2.0\n"
MCAP_MAGIC = b"\x89MCAP0\r\n"
MAX_RECORD_SIZE = 1 << 30  # it bounds the memory that a corrupt length field can claim

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "bz2": bz2.BZ2Decompressor,
    "lz4": LZ4FrameDecompressor,
    "zstd": zstd.ZstdDecompressor,
}
_MCAP_FOOTER = 2
_MCAP_SCHEMA = 3
_MCAP_CHANNEL = 4
_MCAP_MESSAGE = 5
_MCAP_CHUNK = 6


def scan_ros1_bag(file: BinaryIO) -> Iterator[RawMessage]:
    """Yield the messages of a ROS 1 bag in the order in which they were written."""
    file.seek(len(ROS1_MAGIC))
    topics: dict[int, Topic] = {}
    for header, content in _read_ros1_records(file):
        record_type = header.get_uint8("op")
        if record_type == RecordType.CONNECTION:
            message_type = normalize_msgtype(_parse_ros1_fields(content).get_string("type"))
            topics[header.get_uint32("conn")] = Topic(normalize(header.get_string("topic")), message_type, True)
        elif record_type == RecordType.MSGDATA:
            yield RawMessage(topics[header.get_uint32("conn")], header.get_time("time"), content)


def scan_mcap(file: BinaryIO) -> Iterator[RawMessage]:
    """Yield the messages of an MCAP file in the order in which they were written."""
    file.seek(len(MCAP_MAGIC))
    type_by_schema: dict[int, str] = {}
    topics: dict[int, Topic] = {}
    for opcode, record in _read_mcap_records(file):
        if opcode == _MCAP_SCHEMA:
            [schema_id] = _unpack("<H", record)
            type_by_schema[schema_id] = normalize_msgtype(_read_string(record))
        elif opcode == _MCAP_CHANNEL:
            channel_id, schema_id = _unpack("<HH", record)
            name = _read_string(record)
            topics[channel_id] = Topic(name, type_by_schema.get(schema_id, ""), _read_string(record) == "ros1")
        elif opcode == _MCAP_MESSAGE:
            channel_id, log_time_ns = _unpack("<H4xQ8x", record)
            yield RawMessage(topics[channel_id], log_time_ns, record.read())
        elif opcode == _MCAP_FOOTER and file.read(len(MCAP_MAGIC)) == MCAP_MAGIC:
            return
    raise EOFError("it has no footer")


def _read_ros1_records(stream: BinaryIO, is_chunk: bool = False) -> Iterator[tuple[Header, bytes]]:
    """Yield the header and the data of each record, with the records of each chunk in its position."""
    while _has_more(stream):
        header = _parse_ros1_fields(_read_sized(stream))
        if is_chunk or header.get_uint8("op") != RecordType.CHUNK:
            yield header, _read_sized(stream)
            continue
        # The recorder fills in a chunk's size when it closes the chunk, so an open one extends to the end of the file.
        content = stream.read(min(read_uint32(stream) or MAX_RECORD_SIZE, MAX_RECORD_SIZE))
        yield from _read_ros1_records(_decompress(content, header.get_string("compression")), is_chunk=True)


def _parse_ros1_fields(content: bytes) -> Header:
    return Header.read(BytesIO(struct.pack("<I", len(content)) + content))


def _read_mcap_records(stream: BinaryIO, is_chunk: bool = False) -> Iterator[tuple[int, BinaryIO]]:
    """Yield the opcode and the content of each record, with the records of each chunk in its position."""
    while _has_more(stream):
        opcode, size = _unpack("<BQ", stream)
        content = stream.read(min(size, MAX_RECORD_SIZE))
        record = BytesIO(content)
        if opcode == _MCAP_CHUNK and not is_chunk:
            record.seek(28)  # past two times, the uncompressed size and a checksum
            compression = _read_string(record)
            [records_size] = _unpack("<Q", record)
            yield from _read_mcap_records(_decompress(record.read(records_size), compression), is_chunk=True)
        if opcode == 0 or len(content) < size:  # a file system fills unwritten blocks with zeros
            raise EOFError("a record is incomplete")
        yield opcode, record


def _decompress(content: bytes, compression: str) -> BinaryIO:
    """Return the records in a chunk's `content`, or as many as can be decompressed if it is incomplete."""
    if compression in ("", "none"):
        return BytesIO(content)
    return BytesIO(_DECOMPRESSORS[compression]().decompress(content, MAX_RECORD_SIZE))


def _has_more(stream: BinaryIO) -> bool:
    is_at_end = not stream.read(1)
    if not is_at_end:
        stream.seek(-1, 1)
    return not is_at_end


def _unpack(layout: str, stream: BinaryIO) -> tuple[int, ...]:
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))


def _read_sized(stream: BinaryIO) -> bytes:
    """Return the bytes that follow a 32-bit length."""
    size = read_uint32(stream)
    content = stream.read(min(size, MAX_RECORD_SIZE))
    if len(content) < size:
        raise EOFError("a record is incomplete")
    return content


def _read_string(stream: BinaryIO) -> str:
    return _read_sized(stream).decode()

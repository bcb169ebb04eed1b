"""The records that the reader of each file format provides."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple


class Topic(NamedTuple):
    """A named sequence of messages of one type."""

    name: str
    message_type: str  # in ROS 2's spelling, such as sensor_msgs/msg/Image
    is_ros1: bool  # whether its messages have ROS 1's serialization, and not CDR


class RawMessage(NamedTuple):
    """A serialized message."""

    topic: Topic
    log_time_ns: int  # when the recorder received it
    content: bytes


class Storage(NamedTuple):
    """One open file of a recording."""

    message_counts: Counter[Topic]
    read_messages: Callable[[Collection[Topic]], Iterator[RawMessage]]  # several iterators may be in use at a time
    is_truncated: bool = False

"""Stubs of rclpy and tf2_ros, and message classes with rclpy's defaults and type checks, from rosbags' definitions."""

import importlib.util
import sys
from array import array
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from ros_messages import TYPESTORE, create_transform
from rosbags.interfaces import Nodetype
from rosbags.typesys import get_types_from_msg

from depthfuse.io.ros.transforms import TransformBuffer

_VISION_MESSAGES = {
    "ObjectHypothesis": "string class_id\nfloat64 score",
    "ObjectHypothesisWithPose": "ObjectHypothesis hypothesis\ngeometry_msgs/PoseWithCovariance pose",
    "BoundingBox3D": "geometry_msgs/Pose center\ngeometry_msgs/Vector3 size",
    "Detection3D": "std_msgs/Header header\nObjectHypothesisWithPose[] results\nBoundingBox3D bbox\nstring id",
    "Detection3DArray": "std_msgs/Header header\nDetection3D[] detections",
}
_PYTHON_TYPES = {"string": str, "bool": bool, "float32": float, "float64": float}  # the others are integers

for _name, _definition in _VISION_MESSAGES.items():
    TYPESTORE.register(get_types_from_msg(_definition, f"vision_msgs/msg/{_name}"))


class StubMessage:
    """The base of the message classes. A field accepts only the type of its default value."""

    def __init__(self, **values):
        vars(self).update({name: _create_default(*field) for name, field in TYPESTORE.fielddefs[self.__msgtype__][1]})
        for name, value in values.items():
            setattr(self, name, value)

    def __setattr__(self, name, value):
        if type(value) is not type(vars(self)[name]) and not hasattr(value, "__dataclass_fields__"):
            raise TypeError(f"{self.__msgtype__}.{name} cannot be a {type(value)}.")
        vars(self)[name] = value


@cache
def get_message_class(type_name):
    """Return the stub class of a type such as "sensor_msgs/msg/Image"."""
    constants = {name: value for name, _, value in TYPESTORE.fielddefs[type_name][0]}
    return type(type_name, (StubMessage,), {"__msgtype__": type_name, **constants})


def _create_default(node_type, details):
    if node_type == Nodetype.BASE:
        return _PYTHON_TYPES.get(details[0], int)()
    if node_type == Nodetype.NAME:
        return get_message_class(details)()
    (item_node_type, item_details), length = details
    if item_node_type == Nodetype.NAME:
        return []
    return np.zeros(length) if node_type == Nodetype.ARRAY else array("B" if item_details[0] == "uint8" else "d")


def convert_to_rosbags(value):
    """Return a stub message, or one of its fields, in the types of rosbags."""
    if isinstance(value, StubMessage):
        fields = {name: convert_to_rosbags(field) for name, field in vars(value).items()}
        return TYPESTORE.types[value.__msgtype__](**fields)
    if isinstance(value, list):
        return [convert_to_rosbags(item) for item in value]
    return np.asarray(value) if isinstance(value, array) else value


class StubNode:
    """Records what a node publishes and logs. `receive_message` calls a subscription's callback."""

    parameters: dict
    remappings: dict

    def __init__(self, name):
        self.subscriptions = {}
        self.published = defaultdict(list)
        self.log_lines = []

    def declare_parameter(self, name, default):
        return SimpleNamespace(value=self.parameters.get(name, default))

    def resolve_topic_name(self, topic):
        return self.remappings.get(topic, f"/{topic}")

    def create_subscription(self, message_class, topic, callback, qos_profile):
        self.subscriptions[topic] = (message_class.__msgtype__, callback)

    def create_publisher(self, message_class, topic, qos_profile):
        def publish(message):
            content = TYPESTORE.serialize_cdr(convert_to_rosbags(message), message_class.__msgtype__)
            self.published[topic].append(TYPESTORE.deserialize_cdr(content, message_class.__msgtype__))

        return SimpleNamespace(publish=publish)

    def get_logger(self):
        def log(text, throttle_duration_sec):
            self.log_lines.append(text)

        return SimpleNamespace(warning=log, error=log)

    def receive_message(self, topic, message):
        type_name, callback = self.subscriptions[topic]
        assert message.__msgtype__ == type_name
        callback(message)


class StubDuration:
    def __init__(self, *, seconds):
        self.seconds = seconds

    def to_msg(self):
        return get_message_class("builtin_interfaces/msg/Duration")(sec=self.seconds)


class StubTransformError(Exception):
    pass


class StubBuffer(TransformBuffer):
    """tf2_ros.Buffer, on depthfuse's own buffer."""

    def clear(self):
        self.__init__()

    def lookup_transform(self, target_frame, source_frame, time, timeout):
        matrix = self.get_transform(target_frame, source_frame, time.sec * 10**9 + time.nanosec)
        if matrix is None:
            raise StubTransformError(f"No transform from {source_frame} to {target_frame}.")
        return create_transform(target_frame, source_frame, matrix).transforms[0]


def import_example_node(monkeypatch, parameters=None, remappings=None):
    """Return the module examples/ros2_node.py, imported with the stubs."""
    node_class = type("Node", (StubNode,), {"parameters": parameters or {}, "remappings": remappings or {}})
    modules = {
        "rclpy": {},
        "rclpy.duration": {"Duration": StubDuration},
        "rclpy.executors": {"ExternalShutdownException": InterruptedError},
        "rclpy.node": {"Node": node_class},
        "rclpy.qos": {"QoSProfile": dict, "ReliabilityPolicy": SimpleNamespace(BEST_EFFORT=2)},
        "rclpy.time": {"Time": SimpleNamespace(from_msg=lambda stamp: stamp)},
        "tf2_ros": {
            "Buffer": StubBuffer,
            "TransformException": StubTransformError,
            "TransformListener": lambda buffer, node, *, spin_thread: None,
        },
    }
    for type_name in TYPESTORE.fielddefs:
        package, _, name = type_name.split("/")
        modules.setdefault(package, {})
        modules.setdefault(f"{package}.msg", {})[name] = get_message_class(type_name)
    for name, attributes in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**attributes))
    spec = importlib.util.spec_from_file_location("ros2_node", Path(__file__).parents[1] / "examples/ros2_node.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

"""A ROS 2 node that publishes masks, tracked 3D detections and markers. It has not run on hardware or in ROS.

Remap the topics `color`, `depth` (registered to the color image) and `camera_info`. docs/ros.md describes the outputs
and the parameters.
"""

import colorsys
import math
import re
from array import array
from collections import deque
from contextlib import suppress

import numpy as np
import rclpy
from geometry_msgs.msg import Point, Pose, Quaternion, Vector3
from rclpy.duration import Duration
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy
from rclpy.time import Time
from scipy.spatial.transform import RigidTransform, Rotation
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import ColorRGBA
from tf2_ros import Buffer, TransformException, TransformListener
from vision_msgs.msg import Detection3D, Detection3DArray, ObjectHypothesisWithPose
from visualization_msgs.msg import Marker, MarkerArray

import depthfuse

MAX_TIME_DIFFERENCE_S = 0.02  # between a color image and its depth
QUEUE_LENGTH = 10  # after this many color images without depth, the depth sensor has dropped out
TF_TIMEOUT_S = 0.05
MARKER_LIFETIME_S = 2
UNKNOWN_POSE = np.full((4, 4), np.nan)


class DetectorNode(Node):
    """Subscribes to an RGB-D camera, and publishes the results of each frame that it has time for."""

    def __init__(self):
        super().__init__("depthfuse")
        self.model = depthfuse.load(
            self.declare_parameter("model", "indoor").value, threads=self.declare_parameter("threads", 2).value
        )
        is_rectified_topic = re.search(r"[/_]rect(ified)?([/_]|$)", self.resolve_topic_name("color")) is not None
        self.decode_options = {
            "rectified": self.declare_parameter("rectified", is_rectified_topic).value,
            "require_same_frame": self.declare_parameter("require_same_frame", True).value,
        }
        self.world_frame = self.declare_parameter("world_frame", "").value
        self.tf_buffer = Buffer()
        if self.world_frame:  # on its own thread, because inference blocks this node's callbacks
            self.tf_listener = TransformListener(self.tf_buffer, Node("depthfuse_tf"), spin_thread=True)
        self.tracker = depthfuse.Tracker()
        self.last_time_s = -math.inf
        self.uses_poses = False

        self.mask_publisher = self.create_publisher(Image, "mask", 1)
        self.instance_publisher = self.create_publisher(Image, "instances", 1)
        self.object_publisher = self.create_publisher(Detection3DArray, "objects", 1)
        self.marker_publisher = self.create_publisher(MarkerArray, "markers", 1)

        # Not message_filters, which evicts the earliest stamps first, and so can stall when a bag restarts.
        self.colors = deque(maxlen=QUEUE_LENGTH)
        self.depths = deque(maxlen=QUEUE_LENGTH)
        self.camera_info = None
        latest_only = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
        for topic, callback in (("color", self.receive_color), ("depth", self.receive_depth)):
            is_compressed = self.resolve_topic_name(topic).endswith(("/compressed", "/compressedDepth"))
            self.create_subscription(CompressedImage if is_compressed else Image, topic, callback, latest_only)
        self.create_subscription(CameraInfo, "camera_info", self.receive_camera_info, latest_only)

    def receive_camera_info(self, camera_info):
        self.camera_info = camera_info

    def receive_color(self, color):
        self.colors.append(color)
        depth = pop_simultaneous_message(self.depths, color)
        if depth is not None or len(self.colors) == QUEUE_LENGTH:
            self.colors.clear()
            self.process_frame(color, depth)

    def receive_depth(self, depth):
        self.depths.append(depth)
        color = pop_simultaneous_message(self.colors, depth)
        if color is not None:
            self.depths.clear()
            self.process_frame(color, depth)

    def process_frame(self, color, depth):
        """Publish the results of one frame. `depth` is None if the sensor delivered none."""
        try:
            arguments = depthfuse.decode_ros_messages(color, depth, self.camera_info, **self.decode_options)
            if depth is None:
                arguments.update(depth=np.zeros(arguments["rgb"].shape[:2], np.uint16), depth_unit="mm")
            prediction = self.model.predict(**arguments)
            if prediction.objects is not None:
                prediction = self.track_objects(prediction, color.header)
        except depthfuse.DepthfuseError as error:
            self.get_logger().error(f"The frame is skipped. {error}", throttle_duration_sec=5)
            return
        if prediction.mask is not None:
            self.mask_publisher.publish(create_image(prediction.mask.astype("<u2"), "mono16", color.header))
        if prediction.objects is not None:
            self.instance_publisher.publish(create_image(draw_track_ids(prediction), "32SC1", color.header))
            self.publish_objects(prediction, color.header)

    def track_objects(self, prediction, header):
        """Return `prediction` with track ids."""
        time_s = get_time_s(header)
        if time_s < self.last_time_s:
            self.get_logger().warning("Time jumped backward, so the tracks restart.", throttle_duration_sec=5)
            self.tracker = depthfuse.Tracker()
            self.tf_buffer.clear()
        self.last_time_s = time_s
        uses_poses = bool(self.world_frame) and prediction.camera is not None
        if uses_poses != self.uses_poses:  # a Tracker cannot change from the camera frame to the world frame
            self.tracker = depthfuse.Tracker()
            self.uses_poses = uses_poses
        return self.tracker.update(prediction, time_s, self.look_up_pose(header) if uses_poses else None)

    def look_up_pose(self, header):
        """Return the 4x4 camera-to-world matrix at the time of `header`, or UNKNOWN_POSE."""
        try:
            transform = self.tf_buffer.lookup_transform(
                self.world_frame, header.frame_id, Time.from_msg(header.stamp), Duration(seconds=TF_TIMEOUT_S)
            ).transform
        except TransformException as error:
            self.get_logger().warning(f"The camera's pose is unknown. {error}", throttle_duration_sec=5)
            return UNKNOWN_POSE
        translation = [getattr(transform.translation, axis) for axis in "xyz"]
        rotation = Rotation.from_quat([getattr(transform.rotation, axis) for axis in "xyzw"])
        return RigidTransform.from_components(translation, rotation).as_matrix()

    def publish_objects(self, prediction, header):
        """Publish the objects that have a measured 3D box, and replace the markers."""
        markers = [Marker(header=header, action=Marker.DELETEALL)]
        # Without positions there is no message, because an empty one would state that there are no objects.
        if prediction.camera is None:
            self.get_logger().warning("No objects: camera_info is missing or uncalibrated.", throttle_duration_sec=5)
        elif prediction.sensor_dropout:  # Detection3D has no field to mark a position from estimated depth
            problem = f"no valid depth image has a stamp within {MAX_TIME_DIFFERENCE_S} s of the color image's"
            self.get_logger().warning(f"No objects: {problem}.", throttle_duration_sec=5)
        elif prediction.color_dropout and not prediction.objects:
            self.get_logger().warning("No objects: the color image is black or white.", throttle_duration_sec=5)
        else:
            if prediction.color_dropout:
                self.get_logger().warning("No usable color: the objects come from depth.", throttle_duration_sec=5)
            objects = [item for item in prediction.objects if item.box_3d is not None]
            detections = [create_detection(item, header) for item in objects]
            self.object_publisher.publish(Detection3DArray(header=header, detections=detections))
            markers += [marker for item in objects for marker in create_markers(item, header)]
        self.marker_publisher.publish(MarkerArray(markers=markers))


def get_time_s(header):
    return header.stamp.sec + header.stamp.nanosec / 1e9


def pop_simultaneous_message(queue, message):
    """Return the message in `queue` with the stamp of `message`, or None. Remove it and those that arrived earlier."""
    differences_s = [abs(get_time_s(other.header) - get_time_s(message.header)) for other in queue]
    if min(differences_s, default=math.inf) > MAX_TIME_DIFFERENCE_S:
        return None
    for _ in range(np.argmin(differences_s)):
        queue.popleft()
    return queue.popleft()


def draw_track_ids(prediction):
    """Return the (H, W) track id of each pixel, or 0. Where objects overlap, the one with the higher score is used."""
    track_ids = np.zeros(prediction.rgb.shape[:2], "<i4")
    for item in reversed(prediction.objects):
        if item.mask is not None:
            track_ids[item.mask.window][item.mask.pixels] = item.track_id
    return track_ids


def create_image(values, encoding, header):
    """Return the Image of a little-endian (H, W) array."""
    height, width = values.shape
    data = array("B", values.tobytes())  # rclpy validates any other type byte by byte
    return Image(header=header, height=height, width=width, encoding=encoding, step=width * values.itemsize, data=data)


def create_vector(message_type, values):
    """Return a Point, a Vector3 or a Quaternion. rclpy accepts only built-in floats."""
    return message_type(**{axis: float(value) for axis, value in zip("xyzw", values, strict=False)})


def create_pose(box):
    """Return the Pose of a `depthfuse.Box3D`."""
    orientation = create_vector(Quaternion, Rotation.from_matrix(box.rotation).as_quat())
    return Pose(position=create_vector(Point, box.center_m), orientation=orientation)


def create_detection(item, header):
    """Return the Detection3D of a tracked `depthfuse.DetectedObject`."""
    result = ObjectHypothesisWithPose()
    result.hypothesis.class_id = item.label
    result.hypothesis.score = float(item.score)
    result.pose.pose = create_pose(item.box_3d)
    detection = Detection3D(header=header, id=str(item.track_id), results=[result])
    detection.bbox.center = result.pose.pose
    detection.bbox.size = create_vector(Vector3, item.box_3d.extent_m)
    return detection


def create_markers(item, header):
    """Return a translucent box in the color of the track, and its label."""
    fields = {
        "header": header,
        "id": item.track_id,
        "pose": create_pose(item.box_3d),
        "lifetime": Duration(seconds=MARKER_LIFETIME_S).to_msg(),
    }
    red, green, blue = colorsys.hsv_to_rgb(item.track_id * 0.618 % 1, 0.8, 1.0)
    box = Marker(ns="boxes", type=Marker.CUBE, color=ColorRGBA(r=red, g=green, b=blue, a=0.4), **fields)
    box.scale = create_vector(Vector3, np.maximum(item.box_3d.extent_m, 0.001))  # RViz rejects a scale of 0
    label = Marker(ns="labels", type=Marker.TEXT_VIEW_FACING, text=f"{item.label} {item.track_id}", **fields)
    label.color = ColorRGBA(r=1.0, g=1.0, b=1.0, a=1.0)
    label.scale.z = 0.08  # the height of the text in meters
    return box, label


if __name__ == "__main__":
    # The shutdown at the end of the block stops the tf thread, which would keep the process alive after an exception.
    with suppress(KeyboardInterrupt, ExternalShutdownException), rclpy.init():
        rclpy.spin(DetectorNode())

"""Prints the ids and positions of the objects that a RealSense camera sees, in meters.

It requires `pip install pyrealsense2`, and has not been tested on hardware.
"""

import time

import numpy as np
import pyrealsense2 as rs

import depthfuse

model = depthfuse.load("indoor", threads=2)
tracker = depthfuse.Tracker()

stream_config = rs.config()
stream_config.enable_stream(rs.stream.color, 640, 480, rs.format.rgb8, 30)
stream_config.enable_stream(rs.stream.depth, 640, 480, rs.format.z16, 30)
pipeline = rs.pipeline()
profile = pipeline.start(stream_config)
aligner = rs.align(rs.stream.color)

intrinsics = profile.get_stream(rs.stream.color).as_video_stream_profile().get_intrinsics()
camera = {
    **{name: getattr(intrinsics, name) for name in ("fx", "fy", "ppx", "ppy", "width", "height", "coeffs")},
    "distortion_model": str(intrinsics.model),
    "aligned": True,  # by `aligner`
}
# The unit depends on the device: by default 1 mm for a D435, and 0.1 mm for a D405.
depth_unit = f"{profile.get_device().first_depth_sensor().get_depth_scale():.7f}m"

try:
    while True:
        frames = aligner.process(pipeline.wait_for_frames())
        color_frame = frames.get_color_frame()
        depth_frame = frames.get_depth_frame()
        if not color_frame:
            continue
        rgb = np.asarray(color_frame.get_data())
        depth = np.asarray(depth_frame.get_data()) if depth_frame else np.zeros(rgb.shape[:2], np.uint16)
        prediction = model.predict(rgb, depth, camera=camera, depth_unit=depth_unit)
        prediction = tracker.update(prediction, time.monotonic())
        if prediction.sensor_dropout:
            print("No depth from the sensor.")
            continue
        if prediction.color_dropout:
            print("No usable color, so the objects come from depth alone.")
        for detection in prediction.objects:
            print(detection.track_id, detection.label, detection.track_position_m)
finally:
    pipeline.stop()

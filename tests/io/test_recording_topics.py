"""The selection of a recording's topics, with the names that camera drivers publish."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from bag_writers import START_NS, create_compressed_image, create_image, write_bag

from depthfuse.errors import FileError
from depthfuse.io.recordings.recording import open_recording
from depthfuse.io.recordings.topics import select_topics

PIXELS = {
    "rgb8": np.zeros((2, 2, 3), np.uint8),
    "mono8": np.zeros((2, 2), np.uint8),
    "mono16": np.zeros((2, 2), np.uint16),
    "16UC1": np.zeros((2, 2), np.uint16),
    "32FC1": np.zeros((2, 2), np.float32),
}
# Each line is a topic, its encoding and its frame. The topics that must be selected have an asterisk.
DRIVERS = {
    "realsense-ros": """
        */camera/camera/color/image_raw rgb8 color
        /camera/camera/color/image_raw/compressed rgb8 color
        /camera/camera/depth/image_rect_raw 16UC1 depth
        */camera/camera/aligned_depth_to_color/image_raw 16UC1 color
        /camera/camera/aligned_depth_to_color/image_raw/compressedDepth 16UC1 color
        /camera/camera/aligned_depth_to_infra1/image_raw 16UC1 infra1
        /camera/camera/infra1/image_rect_raw mono8 infra1
        /camera/camera/infra/image_rect_raw rgb8 infra""",
    "Orbbec": """
        */camera/color/image_raw rgb8 color
        */camera/depth/image_raw 16UC1 color
        /camera/depth/image_unaligned 16UC1 depth
        /camera/depth_to_color/image_raw rgb8 color
        /camera/ir/image_raw mono16 ir
        /camera/left_ir/image_raw 16UC1 ir""",
    "ZED": """
        */zed/zed_node/rgb/image_rect_color rgb8 left
        /zed/zed_node/rgb_raw/image_raw_color rgb8 left
        /zed/zed_node/left/image_rect_color rgb8 left
        /zed/zed_node/left/image_rect_gray mono8 left
        /zed/zed_node/right/image_rect_color rgb8 right
        /zed/zed_node/stereo/image_rect_color rgb8 center
        */zed/zed_node/depth/depth_registered 32FC1 left
        /zed/zed_node/confidence/confidence_map 32FC1 left""",
    "ZED 5.1": """
        */zed/zed_node/rgb/color/rect/image rgb8 left
        /zed/zed_node/rgb/color/raw/image rgb8 left
        /zed/zed_node/right/color/rect/image rgb8 right
        */zed/zed_node/depth/depth_registered 32FC1 left""",
    "openni2": """
        /camera/rgb/image_raw rgb8 rgb
        */camera/rgb/image_rect_color rgb8 rgb
        /camera/depth/image_raw 16UC1 depth
        /camera/depth_registered/image_raw 16UC1 rgb
        */camera/depth_registered/hw_registered/image_rect_raw 16UC1 rgb""",
    "Gazebo": """
        */rgbd_camera/image rgb8 link
        */rgbd_camera/depth_image 32FC1 link""",
    "Azure Kinect": """
        */rgb/image_raw rgb8 rgb
        /rgb_to_depth/image_raw rgb8 depth
        /depth/image_raw 16UC1 depth
        */depth_to_rgb/image_raw 16UC1 rgb
        /ir/image_raw mono16 depth""",
    "OAK": """
        */oak/rgb/image_raw rgb8 rgb
        /oak/rgb/preview/image_raw rgb8 rgb
        /oak/left/image_rect mono8 left
        */oak/stereo/image_raw 16UC1 rgb""",
    "TUM": """
        */camera/rgb/image_color rgb8 /openni_rgb_optical_frame
        */camera/depth/image 32FC1 /openni_rgb_optical_frame""",
    "compressed only": """
        */camera/color/image_raw/compressed rgb8 color
        /camera/depth/image_raw/compressed 16UC1 depth
        */camera/depth/image_raw/compressedDepth 16UC1 depth""",
}
TWO_CAMERAS = """
    /cam1/color/image_raw rgb8 color
    /cam1/depth/image_raw 16UC1 depth
    /cam2/color/image_raw rgb8 color
    /cam2/depth/image_raw 16UC1 depth"""


def select_names(table, color_name=None, depth_name=None):
    """Write one image for each line of `table`, and return the names of the selected topics."""
    entries = []
    for line in table.strip().splitlines():
        name, encoding, frame_id = line.replace("*", "").split()
        if "/compressed" in name:
            content = cv2.imencode(".png", PIXELS[encoding])[1].tobytes()
            entries.append(create_compressed_image(name, content, f"{encoding}; png", START_NS, frame_id))
        else:
            entries.append(create_image(name, PIXELS[encoding], START_NS, frame_id, encoding=encoding))
    with open_recording(write_bag(Path("a.mcap"), entries)) as recording:
        return [topic.name for topic in select_topics(recording, color_name, depth_name, use_depth=True) if topic]


@pytest.mark.parametrize("table", DRIVERS.values(), ids=DRIVERS)
def test_topics_of_a_driver_are_found(table):
    assert select_names(table) == [word[1:] for word in table.split() if word.startswith("*")]


@pytest.mark.parametrize(
    "table",
    [TWO_CAMERAS, "/left/color/image_raw rgb8 left\n/right/color/image_raw rgb8 right"],
    ids=["numbered", "left and right"],
)
def test_two_cameras_are_listed_with_the_flag(table):
    with pytest.raises(FileError, match=r"/color/image_raw, /\w+/color/image_raw. Select one with --color-topic"):
        select_names(table)


def test_right_camera_with_its_own_depth_is_not_a_stereo_image():
    with pytest.raises(FileError, match="Select one with --color-topic"):
        select_names(TWO_CAMERAS.replace("cam1", "camera/wrist_left").replace("cam2", "camera/wrist_right"))


@pytest.mark.parametrize("names", [("/cam2/color/image_raw", None), (None, "cam2/depth/image_raw")])
def test_one_named_topic_selects_the_other_of_its_camera(names):
    assert select_names(TWO_CAMERAS, *names) == ["/cam2/color/image_raw", "/cam2/depth/image_raw"]


def test_two_depth_topics_are_listed_with_the_flag():
    with pytest.raises(FileError, match=r"/front/depth, /rear/depth. Select one with --depth-topic"):
        select_names("/image rgb8 a\n/front/depth 16UC1 b\n/rear/depth 16UC1 c")


def test_unknown_topic_lists_the_image_topics():
    with pytest.raises(FileError, match=r"no images on /cam3. Give --color-topic one of: /cam1/color/image_raw"):
        select_names(TWO_CAMERAS, "/cam3")


@pytest.mark.parametrize("names", [("/cam1/depth/image_raw", None), (None, "/cam1/color/image_raw")])
def test_topic_of_the_wrong_kind_is_rejected(names):
    with pytest.raises(FileError, match=r"Give --\w+-topic a topic"):
        select_names(TWO_CAMERAS, *names)


def test_recording_without_color_says_so():
    with pytest.raises(FileError, match=r"has no color images. Its image topics are /depth/image, /infra1/image"):
        select_names("/depth/image 16UC1 depth\n/infra1/image mono8 depth")


def test_infrared_is_used_if_it_is_named():
    names = select_names("/depth/image 16UC1 depth\n/ir/image mono16 depth", "/ir/image")
    assert names == ["/ir/image", "/depth/image"]

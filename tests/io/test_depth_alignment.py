"""Detection of depth that is not aligned to its image."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scenes import generate_scene

from depthfuse.errors import FileError
from depthfuse.inference.demo import load_sample_pair
from depthfuse.inference.depth_validation import AlignmentValidator
from depthfuse.io.depth_alignment import find_misalignment
from depthfuse.structures import Frame


@pytest.fixture(scope="module")
def frame():
    return Frame(*load_sample_pair(), name="sample.png")


def zoom_image(frame, scale):
    """Return `frame` with its image magnified about the center."""
    height, width = frame.rgb.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), 0, scale)
    return replace(frame, rgb=cv2.warpAffine(frame.rgb, matrix, (width, height)))


def test_error_names_the_image_the_scale_and_the_override(frame):
    with pytest.raises(FileError, match=r'sample\.png .* scaling by 1\.55 .*"aligned": true'):
        raise find_misalignment([zoom_image(frame, 1.55)])


def test_frame_without_depth_does_not_hide_a_misalignment(frame):
    dropout = replace(frame, depth_m=np.zeros_like(frame.depth_m))
    assert find_misalignment([dropout, zoom_image(frame, 1.55)]) is not None


@pytest.mark.parametrize("scale", [0.9, 1, 1.1])
def test_roughly_aligned_depth_passes(frame, scale):
    assert find_misalignment([zoom_image(frame, scale)]) is None


@pytest.mark.parametrize(
    "change_image",
    [np.zeros_like, lambda rgb: rgb // 30, lambda rgb: cv2.blur(rgb, (61, 61))],
    ids=["black", "dark", "blurred"],
)
def test_image_without_distinct_edges_passes(frame, change_image):
    assert find_misalignment([replace(frame, rgb=change_image(frame.rgb))]) is None


def test_sparse_depth_passes(frame):
    is_sampled = np.random.default_rng(0).random(frame.depth_m.shape) < 0.03
    assert find_misalignment([replace(frame, depth_m=frame.depth_m * is_sampled)]) is None


@pytest.mark.parametrize("size", [(112, 84), (84, 112), (24, 12), (2000, 12)])
def test_object_that_is_visible_only_in_depth_passes(size):
    scene = generate_scene(0, *size)
    assert find_misalignment([Frame(scene.rgb, scene.depth_mm / np.float32(1000))]) is None


def test_frames_without_edges_do_not_end_the_validation(frame):
    validator = AlignmentValidator()
    frame = replace(frame, is_alignment_assumed=True)
    for _ in range(5):
        validator.validate_frame(replace(frame, rgb=np.zeros_like(frame.rgb)))
    with pytest.raises(FileError, match="not aligned"):
        validator.validate_frame(zoom_image(frame, 1.55))


def test_later_misalignment_of_a_source_is_detected(frame):
    validator = AlignmentValidator()
    frame = replace(frame, is_alignment_assumed=True)
    frames = [frame] * 5 + [zoom_image(frame, 1.55)] * 30
    with pytest.raises(FileError, match="not aligned"):
        list(map(validator.validate_frame, frames))

"""The transform from the camera frame to the robot frame, in each accepted format."""

import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from depthfuse import DepthfuseError
from depthfuse.io.extrinsics import read_pose

ROTATION = Rotation.from_euler("xyz", (-100, 5, -90), degrees=True)
TRANSLATION_M = [0.1, 0.0, 0.5]
MATRIX = np.vstack([np.column_stack([ROTATION.as_matrix(), TRANSLATION_M]), [0, 0, 0, 1]])
ROS_TRANSFORM = {
    "translation": dict(zip("xyz", TRANSLATION_M, strict=True)),
    "rotation": dict(zip("xyzw", ROTATION.as_quat(), strict=True)),
}
FILE_CONTENTS = {
    "text": "# camera to base\n" + "\n".join(" ".join(map(str, row)) for row in MATRIX),
    "JSON 3x4": json.dumps(MATRIX[:3].tolist()),
    "JSON with tabs": json.dumps({"matrix": MATRIX.tolist()}, indent="\t"),
    "ROS": json.dumps({"header": {}, "transform": ROS_TRANSFORM}),
    "YAML": f"translation: {TRANSLATION_M}\nrotation: {ROTATION.as_matrix().tolist()}",
}


@pytest.mark.parametrize("file_format", FILE_CONTENTS)
def test_transform_file_matches_scipy(tmp_path, file_format):
    path = tmp_path / "pose.txt"
    path.write_text(FILE_CONTENTS[file_format])
    assert read_pose(path).transform_points([1, 2, 3]) == pytest.approx(ROTATION.apply([1, 2, 3]) + TRANSLATION_M)


@pytest.mark.parametrize(
    ("pose", "message"),
    [
        (MATRIX.T, "last row"),
        (MATRIX * (1, 1, -1, 1), "reflection"),
        (MATRIX[:3] * (1, 1, 1, 1000), "must be in meters"),
        (np.eye(3), "9 numbers"),
        ({**ROS_TRANSFORM, "rotation": [0, 0, 0, 1]}, "name x, y, z and w"),
        ({"rotation": ROS_TRANSFORM["rotation"]}, "no translation"),
        ({**ROS_TRANSFORM, "unit": "cm"}, "unit is 'cm'"),
        ({"matrix": MATRIX.tolist(), "inverse": True}, "'inverse' is unknown"),
        ({**ROS_TRANSFORM, "translation": [0, float("nan"), 0]}, "finite"),
        (MATRIX[:3] * (1, 1, 1e308, 1), "orthonormal"),
    ],
)
def test_invalid_or_ambiguous_transform_is_rejected(pose, message):
    with pytest.raises(DepthfuseError, match=message):
        read_pose(pose)


def test_decimal_comma_is_rejected(tmp_path):
    path = tmp_path / "pose.yaml"
    path.write_text("translation: {x: 0,1, y: 0, z: 0,5}\nrotation: {x: 0, y: 0, z: 0, w: 1}")
    with pytest.raises(DepthfuseError, match=r"pose\.yaml.*decimal comma"):
        read_pose(path)

"""Quaternions and rotation matrices, against SciPy."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial.transform import Rotation, Slerp

from depthfuse.io.rotations import convert_matrix_to_quaternion, convert_quaternion_to_matrix, interpolate_quaternions

HALF_TURNS = Rotation.from_rotvec(np.pi * np.eye(3))
ROTATIONS = Rotation.concatenate([Rotation.identity(2), HALF_TURNS[0], Rotation.random(20, rng=0), HALF_TURNS[1]])


def test_quaternion_of_any_length_gives_its_matrix():
    actual = [convert_quaternion_to_matrix(-1.3 * quaternion) for quaternion in ROTATIONS.as_quat()]
    np.testing.assert_allclose(actual, ROTATIONS.as_matrix(), atol=1e-12)


def test_matrix_gives_its_unit_quaternion():
    actual = [convert_matrix_to_quaternion(matrix) for matrix in ROTATIONS.as_matrix()]
    np.testing.assert_allclose(np.abs(np.vecdot(actual, ROTATIONS.as_quat())), 1)


@pytest.mark.parametrize("end_scale", [1, -1.01])
@pytest.mark.parametrize("fraction", [0, 0.3, 1])
def test_interpolation_follows_the_shortest_arc(fraction, end_scale):
    rotations = Rotation.concatenate([Rotation.identity(2), Rotation.random(20, rng=0)])
    quaternions = rotations.as_quat()
    actual = [interpolate_quaternions(a, end_scale * b, fraction) for a, b in pairwise(quaternions)]
    expected = Slerp(range(len(rotations)), rotations)(np.arange(len(actual)) + fraction)
    np.testing.assert_allclose(np.abs(np.vecdot(actual, expected.as_quat())), 1)

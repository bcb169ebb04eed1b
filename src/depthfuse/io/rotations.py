"""Conversions between 3x3 rotation matrices and quaternions, whose order is x, y, z, w."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray


def convert_quaternion_to_matrix(quaternion: ArrayLike) -> NDArray:
    """Return the rotation of a quaternion of any length above 0."""
    x, y, z, w = np.asarray(quaternion, float).tolist()
    cross_product = np.array([[0, -z, y], [z, 0, -x], [-y, x, 0]])
    return np.eye(3) + 2 * (w * cross_product + cross_product @ cross_product) / (x * x + y * y + z * z + w * w)


def convert_matrix_to_quaternion(rotation: ArrayLike) -> NDArray:
    """Return the unit quaternion that is nearest to a 3x3 matrix (Bar-Itzhack, 2000). Its sign is arbitrary."""
    matrix = np.asarray(rotation, float)
    skew = (matrix - matrix.T)[[2, 0, 1], [1, 2, 0]]
    trace = matrix.trace()
    symmetric = np.block([[matrix + matrix.T - trace * np.eye(3), skew[:, None]], [skew, trace]])
    return np.linalg.eigh(symmetric).eigenvectors[:, -1]


def interpolate_quaternions(start: NDArray, end: NDArray, fraction: float) -> NDArray:
    """Return the unit quaternion at `fraction` of the shortest arc from `start` to `end`."""
    start = start / np.linalg.norm(start)
    end = end / math.copysign(np.linalg.norm(end), start @ end)
    half_turns = math.acos(min(start @ end, 1)) / math.pi
    # Unlike the usual ratio of sines, that of sinc is defined for equal rotations.
    weights = np.array([1 - fraction, fraction])
    return weights * np.sinc(weights * half_turns) / np.sinc(half_turns) @ [start, end]

"""Renders random furnished rooms with depth, by ray casting. They depend on no dataset and on no terms of use."""

import math
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
import skimage.data
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

# The photos of scikit-image that are in the public domain or under CC0.
PHOTO_NAMES = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket", "text")
TEXTURE_SIDE = 128


class Shape(NamedTuple):
    """A box or an ellipsoid, in meters. The y axis points up from the floor."""

    center: NDArray
    half_extent: NDArray
    yaw: float
    material: int
    is_round: bool = False


def render_room(height: int, width: int, rng: Generator) -> tuple[NDArray, NDArray]:
    """Return a (height, width, 3) uint8 image of a random room, and its (height, width) depth in meters."""
    room_extent = rng.uniform([1.5, 1.2, 1.8], [3, 1.5, 3.5])
    shapes = _sample_shapes(room_extent, rng)
    origin = np.array([rng.uniform(-0.8, 0.8), rng.uniform(1, 1.7), -0.9 * room_extent[2]])
    angles = [rng.normal(0, 0.05), rng.uniform(0, 0.5), rng.uniform(-0.6, 0.6)]
    focal_length = width * rng.uniform(0.75, 1.7)
    y, x = np.mgrid[:height, :width]
    rays = np.stack([(x - width / 2) / focal_length, (height / 2 - y) / focal_length, np.ones(x.shape)], axis=2)
    rays = Rotation.from_euler("zxy", angles).apply(rays.reshape(-1, 3))

    depth_m, shape_indices, normals, uv = _cast_rays(shapes, origin, rays)
    materials = np.array([shape.material for shape in shapes])[shape_indices]
    albedo = np.empty((len(rays), 3))
    for material in np.unique(materials):
        is_material = materials == material
        texels = (uv[is_material] * rng.uniform(40, 200)).astype(int) % TEXTURE_SIDE
        albedo[is_material] = _sample_texture(rng)[texels[:, 1], texels[:, 0]]
    irradiance = np.full(len(rays), rng.uniform(0.2, 0.6))
    for light_position in rng.uniform([-1, 1.5, -1], [1, 2, 0.7], (2, 3)) * room_extent:
        offsets = light_position - origin - rays * depth_m[:, None]
        distances = np.linalg.norm(offsets, axis=1)
        irradiance += rng.uniform(0.3, 1.5) * (normals * offsets).sum(1).clip(0) / distances / (1 + 0.1 * distances**2)

    depth_m = depth_m.reshape(height, width).astype(np.float32)
    log_depth = np.log(depth_m)
    occlusion = (8 * (log_depth - cv2.GaussianBlur(log_depth, (0, 0), rng.uniform(2, 6)))).clip(0, 0.6)
    image = albedo.reshape(height, width, 3) * (irradiance.reshape(height, width) * (1 - occlusion))[..., None] ** 0.7
    image = cv2.GaussianBlur(image * rng.uniform(0.35, 0.6) / image.mean(), (0, 0), 0.55)
    return (255 * image).clip(0, 255).astype(np.uint8), _simulate_sensor(depth_m, rng)


def _sample_shapes(room_extent: NDArray, rng: Generator) -> list[Shape]:
    """Return the walls, the floor and the ceiling, followed by pictures, furniture and clutter."""
    room_center = room_extent * [0, 1, 0]
    shapes = []
    for axis, sign in ((0, -1), (0, 1), (2, 1), (1, -1), (1, 1)):
        normal = np.eye(3)[axis]
        center = room_center + sign * normal * room_extent
        shapes.append(Shape(center, room_extent * (1 - normal) + 0.01, 0, 0 if axis != 1 else len(shapes)))
        for _ in range(0 if axis == 1 else rng.integers(1, 5)):  # pictures, doors and shelves
            half_extent = rng.uniform(0.1, 0.7, 3) * (1 - normal) + rng.choice([0.015, 0.04, 0.2]) * normal
            offset = rng.uniform(-0.8, 0.8, 3) * room_extent * (1 - normal)
            shapes.append(Shape(center + offset, half_extent, 0, len(shapes)))
    for _ in range(rng.integers(3, 8)):
        position = rng.uniform([-0.9, 0, -0.2], [0.9, 0, 0.9]) * room_extent
        shapes += _sample_furniture(position, len(shapes), rng)
    return shapes


def _sample_furniture(position: NDArray, material: int, rng: Generator) -> list[Shape]:
    """Return a table or a solid block at `position` on the floor, with or without a backrest, and objects on it."""
    x, top, z = rng.uniform([0.2, 0.4, 0.2], [0.8, 1, 0.5])
    if rng.random() < 0.5:
        parts = [([0, top / 2, 0], [x, top / 2, z])]
    else:
        legs = [([0.9 * i * x, top / 2, 0.9 * j * z], [0.025, top / 2, 0.025]) for i in (-1, 1) for j in (-1, 1)]
        parts = [([0, top, 0], [x, 0.03, z]), *legs]
    if rng.random() < 0.5:
        parts.append(([0, top + 0.25, z], [x, 0.25, rng.uniform(0.02, 0.12)]))
    yaw = rng.choice([0, math.pi / 2, rng.uniform(0, math.tau)])
    rotation = Rotation.from_euler("y", yaw)
    shapes = [Shape(position + rotation.apply(center), np.array(extent), yaw, material) for center, extent in parts]
    for index in range(1, rng.integers(1, 6)):
        half_extent = np.exp(rng.uniform(-3.5, -1.3, 3))
        center = position + rotation.apply([rng.uniform(-x, x), top + half_extent[1], rng.uniform(-z, z)])
        shapes.append(Shape(center, half_extent, rng.uniform(0, math.tau), 1000 * material + index, rng.random() < 0.5))
    return shapes


def _cast_rays(shapes: list[Shape], origin: NDArray, rays: NDArray) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return, for the first hit of each of (N, 3) `rays`: its depth, shape index, normal and texture coordinates."""
    rotations = Rotation.from_euler("y", [[shape.yaw] for shape in shapes]).as_matrix()
    half_extents = np.array([shape.half_extent for shape in shapes])
    to_unit_shape = rotations.mT / half_extents[:, :, None]
    starts = np.einsum("sij,sj->si", to_unit_shape, origin - [shape.center for shape in shapes])
    world_rays = torch.from_numpy(rays.T).float()
    depths = []
    for shape, matrix, start in zip(shapes, to_unit_shape, torch.from_numpy(starts[..., None]).float(), strict=True):
        directions = torch.from_numpy(matrix).float() @ world_rays
        if shape.is_round:
            a, b = directions.square().sum(0), (directions * start).sum(0)
            near = (-b - (b * b - a * (start.square().sum() - 1)).sqrt()) / a  # NaN for a miss
            is_hit = near > 0
        else:
            middle, radius = -start / directions, 1 / directions.abs()
            near = (middle - radius).amax(0)
            is_hit = (near > 0) & (near < (middle + radius).amin(0))
        depths.append(torch.where(is_hit, near, 20).numpy())
    indices = np.argmin(depths, axis=0)
    depth_m = np.min(depths, axis=0)

    points = starts[indices] + np.einsum("nij,nj->ni", to_unit_shape[indices], rays) * depth_m[:, None]
    face_axes = np.abs(points).argmax(1)
    is_round = np.array([shape.is_round for shape in shapes])[indices, None]
    normals = np.einsum("nji,nj->ni", to_unit_shape[indices], points * np.where(is_round, 1, np.eye(3)[face_axes]))
    uv = np.take_along_axis(points * half_extents[indices], np.array([[2, 1], [0, 2], [0, 1]])[face_axes], axis=1)
    return depth_m, indices, normals / np.linalg.norm(normals, axis=1, keepdims=True), -uv


def _sample_texture(rng: Generator) -> NDArray:
    """Return a (TEXTURE_SIDE, TEXTURE_SIDE, 3) albedo: a color with a random amount of a photo or of a pattern."""
    color = (rng.uniform(0.1, 1) * (1 + rng.choice([0.05, 0.3]) * rng.normal([0.3, 0, -0.4], 0.6))).clip(0.02, 1)
    if rng.random() < 0.6:
        photo = _load_photo(rng.choice(PHOTO_NAMES))
        side = rng.integers(80, min(photo.shape[:2]))
        top, left = rng.integers(np.array(photo.shape[:2]) - side)
        pattern = cv2.resize(photo[top:, left:][:side, :side], (TEXTURE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    else:  # stripes, tiles or rows of books
        cells = rng.random((*(2 ** rng.integers(0, 6, 2)), 1)) * rng.uniform(0.6, 1, 3)
        pattern = cv2.resize(cells, (TEXTURE_SIDE,) * 2, interpolation=cv2.INTER_NEAREST)
    return color + rng.choice([0.03, 0.1, 0.3, 0.9]) * (pattern - color)


@cache
def _load_photo(name: str) -> NDArray:
    photo = getattr(skimage.data, name)() / 255
    return photo if photo.ndim == 3 else np.dstack([photo] * 3)


def _simulate_sensor(depth_m: NDArray, rng: Generator) -> NDArray:
    """Return `depth_m` with jagged and displaced edges, spatially correlated noise, and quantization."""
    height, width = depth_m.shape
    noise = cv2.resize(rng.standard_normal((height // 4, width // 4, 3), np.float32), (width, height))
    coordinates = np.dstack(np.meshgrid(np.arange(width), np.arange(height))) + rng.normal(0, 0.7, 2)
    coordinates += rng.uniform(0, 1.2) * noise[..., :2]
    depth_m = cv2.remap(depth_m, coordinates.astype(np.float32), None, cv2.INTER_NEAREST, None, cv2.BORDER_REPLICATE)
    depth_m *= 1 + rng.uniform(0, 0.006) * noise[..., 2]
    step_m = rng.choice([0.001, rng.uniform(0.01, 0.05)])
    return (np.round(depth_m / step_m) * step_m).astype(np.float32)

"""The graph that measures an instance map, against `measure_objects` on the same masks."""

import numpy as np
import pytest
from export_example import create_intrinsics

import depthfuse
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.onnx_export.object_distances import build_distance_graph
from depthfuse.onnx_graph.subgraphs import create_empty_model

OBJECT_COUNT = 7


@pytest.fixture(scope="module")
def measure():
    model = create_empty_model()
    model.graph.CopyFrom(build_distance_graph())
    run_graph = load_onnx_runtime_graph(model.SerializeToString(), 1)

    def measure_instances(instances, depth_m):
        intrinsics = np.float32(list(create_intrinsics(*instances.shape[::-1]).values()))
        scores = np.ones(OBJECT_COUNT, np.float32)
        return run_graph({"instances": instances, "scores": scores, "depth_m": depth_m, "intrinsics": intrinsics})

    return measure_instances


def generate_scene(width, height):
    """Return an instance map and noisy depth. The last object has no pixel."""
    rows, columns = np.indices((height, width))
    radii = np.hypot(rows - height / 2, columns - width / 2) / height
    regions = [
        (rows == 3) & (columns == width - 1),  # one pixel
        (rows < 10) & (columns < 20),  # in a corner
        radii < 0.25,  # a disc whose outline is background
        (radii > 0.3) & (radii < 0.32),  # a thin ring
        rows > height - 12,  # on a slope, and with sparse depth
        (columns > width - 9) & (rows > 20) & (rows < 40),  # without depth
    ]
    instances = np.select(regions, range(len(regions)), -1).astype(np.int32)
    random = np.random.default_rng(0)
    depth_m = np.where(radii < 0.23, 1, 3 + columns / width) * random.normal(1, 0.01, radii.shape)
    depth_m[(instances == 5) | (random.random(radii.shape) < np.where(instances == 4, 0.9, 0.2))] = 0
    return instances, depth_m.astype(np.float32)


@pytest.mark.parametrize("size", [(160, 120), (101, 77), (640, 480)])
@pytest.mark.parametrize("name", ["distance_m", "valid_share", "position_m", "size_m", "depth_range_m"])
def test_graph_equals_measure_objects(measure, size, name):
    instances, depth_m = generate_scene(*size)
    masks = instances == np.arange(OBJECT_COUNT - 1)[:, None, None]
    camera = depthfuse.Camera(*create_intrinsics(*size).values(), *size)
    objects = depthfuse.measure_objects(masks, depth_m, camera=camera, depth_unit="m")
    for actual, item in zip(measure(instances, depth_m)[name], objects, strict=False):
        np.testing.assert_allclose(actual, np.array(getattr(item, name), float), atol=1e-5)


def test_object_without_pixels_has_no_distance(measure):
    outputs = measure(*generate_scene(160, 120))
    np.testing.assert_equal([outputs["distance_m"][-1], outputs["valid_share"][-1]], [np.nan, 0])


def test_depth_of_another_size_is_resized_by_nearest_neighbors(measure):
    instances, _ = generate_scene(160, 120)
    _, depth_m = generate_scene(80, 60)
    np.testing.assert_equal(measure(instances, depth_m), measure(instances, depth_m.repeat(2, 0).repeat(2, 1)))

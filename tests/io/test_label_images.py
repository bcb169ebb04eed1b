"""Operations on label images, against SciPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage, sparse

from depthfuse.io.label_images import find_label_windows, find_nearest_pixels, merge_labels

SHAPES = array_shapes(min_dims=2, max_dims=2, max_side=40)


@given(arrays(np.uint16, SHAPES, elements=st.integers(0, 6)))
def test_windows_bound_each_label(labels):
    expected = {label: window for label, window in enumerate(ndimage.find_objects(labels), 1) if window}
    assert list(find_label_windows(labels).items()) == list(expected.items())


@given(st.lists(st.tuples(st.integers(1, 29), st.integers(1, 29)), max_size=40))
def test_merged_labels_are_the_connected_components(pair_list):
    pairs = np.array(pair_list, np.int32).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(pair_list)), tuple(pairs)), shape=(30, 30))
    _, expected = sparse.csgraph.connected_components(graph, directed=False)
    np.testing.assert_array_equal(merge_labels(np.arange(30), pairs), expected)


@given(arrays(bool, SHAPES).filter(np.any), st.booleans())
def test_nearest_pixels_are_at_the_smallest_distance(pixels, is_transposed):
    pixels = pixels.T if is_transposed else pixels
    nearest = find_nearest_pixels(pixels)
    assert pixels[nearest].all()
    distances = np.hypot(*(nearest - np.indices(pixels.shape)))
    np.testing.assert_allclose(distances, ndimage.distance_transform_edt(~pixels), rtol=0.04)

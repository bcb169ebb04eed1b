"""`extract --frames` selects usable, sharp and varied frames, and with a model the uncertain ones."""

import json
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np
import pytest
from scenes import generate_scene, save_image
from skimage import data

import depthfuse
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.labeling.extraction.coverage import select_covering_indices
from depthfuse.labeling.extraction.frame_quality import compute_sharpness
from depthfuse.labeling.extraction.source import ExtractionSource
from depthfuse.labeling.uncertainty import compute_uncertainty
from depthfuse.structures import Detections

PHOTOS = [cv2.resize(load(), (320, 240), interpolation=cv2.INTER_AREA) for load in (data.astronaut, data.coffee)]


def normalize_rows(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def generate_clusters(sizes, spread=0.02):
    """Return unit vectors around random centers, and the cluster index of each."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    vectors = rng.normal(size=(len(sizes), 64))[labels] + spread * rng.normal(size=(len(labels), 64))
    return normalize_rows(vectors), labels


def extract_frame_indices(images, count, depths=None, **options):
    for index, image in enumerate(images):
        save_image(Path("room/rgb", f"{index}.bmp"), image)
    for index, depth in enumerate(depths or []):
        save_image(Path("room/depth", f"{index}.png"), depth)
    depthfuse.extract("room", frames=count, depth_unit="mm", out="out", **options)
    return [json.loads(line)["frame"] for line in Path("out/frames.jsonl").read_text().splitlines()]


def test_each_cluster_is_selected_however_long_the_camera_rests():
    embeddings, labels = generate_clusters([500, 3, 3, 3])
    assert sorted(labels[select_covering_indices(embeddings, 4)]) == [0, 1, 2, 3]


def test_groups_of_different_frames_are_selected_before_outliers():
    embeddings, labels = generate_clusters([1, 1, 1, 20, 20], spread=0.6)
    assert sorted(labels[select_covering_indices(embeddings, 2)]) == [3, 4]


def test_identical_frames_are_each_selected_once():
    assert sorted(select_covering_indices(normalize_rows(np.ones((3, 8))), 5)) == [0, 1, 2]


def test_preferred_frames_are_selected_from_different_clusters():
    embeddings, labels = generate_clusters([5, 5, 5, 5])
    assert sorted(labels[select_covering_indices(embeddings, 2, np.where(labels % 2, 1, 0.1))]) == [1, 3]


@pytest.mark.parametrize(("square_size", "contrast"), [(20, 200), (80, 200), (80, 20)])
def test_sharpness_of_step_edges_is_independent_of_texture(square_size, contrast):
    rows, columns = np.indices((240, 320)) // square_size
    assert compute_sharpness(((rows + columns) % 2 * contrast).astype(np.uint8)) == pytest.approx(1 / 4, abs=0.02)


@pytest.mark.usefixtures("pixel_embedder")
@pytest.mark.parametrize(
    "degrade",
    [
        np.zeros_like,
        lambda image: image // 12,
        lambda image: cv2.convertScaleAbs(image, alpha=10),
        lambda image: cv2.blur(image, (7, 1)),
        lambda image: cv2.GaussianBlur(image, (0, 0), 2),
    ],
    ids=["black", "dark", "overexposed", "motion-blur", "defocus"],
)
def test_degraded_frames_are_not_selected_although_they_are_the_majority(degrade):
    degraded_images = [degrade(np.ascontiguousarray(photo[::step])) for photo in PHOTOS for step in (1, -1, -1)]
    assert extract_frame_indices([*degraded_images, *PHOTOS], 2) == [6, 7]


@pytest.mark.usefixtures("pixel_embedder")
def test_frames_without_depth_are_not_selected():
    depths = [np.full((240, 320), depth_mm, np.uint16) for depth_mm in (0, 0, 1000, 1000)]
    assert extract_frame_indices([*PHOTOS, PHOTOS[0], PHOTOS[0]], 2, depths) == [2, 3]


@pytest.mark.usefixtures("pixel_embedder")
def test_short_source_gives_all_frames():
    assert extract_frame_indices([*PHOTOS, np.zeros_like(PHOTOS[0])], 10) == [0, 1, 2]


@pytest.mark.parametrize("is_count_known", [True, False])
def test_long_source_is_covered_by_a_bounded_number_of_candidates(pixel_embedder, monkeypatch, is_count_known):
    monkeypatch.setattr("depthfuse.labeling.extraction.selection._CANDIDATE_COUNT_RANGE", (4, 4))
    if not is_count_known:
        monkeypatch.setattr(ExtractionSource, "frame_count", property(lambda _: None, lambda *_: None), raising=False)
    indices = extract_frame_indices([PHOTOS[0]] * 30 + [PHOTOS[1]] * 10, 2)
    assert (len(pixel_embedder), [index >= 30 for index in indices]) == (4, [False, True])


@pytest.mark.usefixtures("real_backbone")
def test_dinov2_selects_one_frame_of_each_scene():
    images = [np.ascontiguousarray(photo[offset:, offset:]) for photo in PHOTOS for offset in (0, 5, 10)]
    assert [index // 3 for index in extract_frame_indices(images, 2)] == [0, 1]


@pytest.mark.usefixtures("pixel_embedder")
def test_model_shifts_the_selection_to_its_uncertain_frames(model):
    scenes = [generate_scene(seed) for seed in range(12)]
    images = [scene.rgb for scene in scenes]
    depths = [scene.depth_mm for scene in scenes]
    indices = extract_frame_indices(images, 3, depths, model=model)
    depthfuse.extract("room", frames=12, model=model, depth_unit="mm", out="all")
    values = np.array([json.loads(line)["uncertainty"] for line in Path("all/frames.jsonl").read_text().splitlines()])
    random_means = [values[list(subset)].mean() for subset in combinations(range(12), 3)]
    assert values[indices].mean() > np.percentile(random_means, 80)


@pytest.mark.parametrize(
    ("scores", "expected"), [([], 0), ([1.0], 0), ([0.5], 1 / 2), ([0.5, 0.5, 0.5], 3 / 4), ([0.75], 1 / 17)]
)
def test_detection_uncertainty_counts_the_ambiguous_scores(scores, expected):
    detections = Detections(np.zeros((len(scores), 4)), np.zeros(len(scores), int), np.array(scores))
    assert compute_uncertainty(InferenceResult({"detect": detections})) == pytest.approx(expected)


def test_mask_uncertainty_is_the_mean_probability_of_the_other_classes():
    assert compute_uncertainty(InferenceResult({}, mask_confidence=np.array([[1, 0.6]]))) == pytest.approx(0.2)

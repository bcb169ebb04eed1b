import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from transformers import Sam2Config, Sam2ImageProcessor, Sam2Model, Sam2Processor

from depthfuse import DepthfuseError
from depthfuse.labeling.box_segmenter import BoxSegmenter
from depthfuse.labeling.depth_shading import DepthShading
from depthfuse.labeling.sam import Sam
from depthfuse.structures import Frame

HEIGHT, WIDTH = 240, 480


def draw_disk(center_x, center_y, radius):
    rows, columns = np.ogrid[:HEIGHT, :WIDTH]
    return np.hypot(columns + 0.5 - center_x, rows + 0.5 - center_y) < radius


def get_disk_box(center_x, center_y, radius):
    return [center_x - radius, center_y - radius, center_x + radius, center_y + radius]


def compute_iou(result, expected):
    pixels = result.mask.expand_to(expected.shape)
    return (pixels & expected).sum() / (pixels | expected).sum()


@pytest.fixture(scope="module")
def tiny_checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "embed_dim_per_stage": [8, 16, 32, 64],
        "blocks_per_stage": [1, 1, 1, 1],
        "global_attention_blocks": [],
        "window_size_per_stage": [8, 4, 8, 4],
    }
    config = Sam2Config(
        vision_config={"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8], "fpn_hidden_size": 32},
        prompt_encoder_config={"hidden_size": 32},
        mask_decoder_config={
            "hidden_size": 32,
            "mlp_dim": 32,
            "num_attention_heads": 2,
            "dynamic_multimask_via_stability": False,
        },
        initializer_range=0.2,
    )
    directory = tmp_path_factory.mktemp("sam")
    Sam2Model(config).save_pretrained(directory)
    return directory


class TestSam:
    def test_logits_equal_those_of_the_transformers_processor(self, tiny_checkpoint):
        rgb = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8), (WIDTH, HEIGHT))
        boxes = np.array([[100.0, 50, 300, 120]])
        inputs = Sam2Processor(Sam2ImageProcessor())(images=rgb, input_boxes=[boxes.tolist()], return_tensors="pt")
        with torch.inference_mode():
            expected = Sam2Model.from_pretrained(tiny_checkpoint)(**inputs, multimask_output=False).pred_masks[0, 0, 0]
        ((logits, _),) = Sam(tiny_checkpoint, "cpu", None, 1024).predict_masks(rgb, boxes / ([WIDTH, HEIGHT] * 2), 1024)
        np.testing.assert_allclose(logits, expected, atol=0.05 * float(expected.std()))

    def test_other_model_is_rejected(self, tiny_backbone):
        with pytest.raises(DepthfuseError, match="is not a SAM 2 model"):
            BoxSegmenter(str(tiny_backbone))

    def test_missing_weights_are_rejected(self, tiny_checkpoint, tmp_path):
        config = json.loads((tiny_checkpoint / "config.json").read_text())
        config["mask_decoder_config"]["num_hidden_layers"] += 1
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").symlink_to(tiny_checkpoint / "model.safetensors")
        with pytest.raises(DepthfuseError, match="lacks the weight"):
            BoxSegmenter(str(tmp_path))

    def test_missing_extra_is_named(self, monkeypatch):
        monkeypatch.setattr("depthfuse.labeling.box_segmenter.find_spec", lambda _: None)
        with pytest.raises(DepthfuseError, match=r"depthfuse\[label\]"):
            BoxSegmenter()


class DiskSam:
    """Predicts the disk that is inscribed in each box, with logits that rise steeply from its outline."""

    def __init__(self, *_):
        self.sizes = []

    def predict_masks(self, image, prompts, size):
        self.sizes.append(size)
        y, x = np.meshgrid(*((np.arange(256) + 0.5) / 256 * side for side in image.shape[:2]), indexing="ij")
        for x1, y1, x2, y2 in np.multiply(prompts, image.shape[1::-1] * 2):
            yield 20 * ((x2 - x1) / 2 - np.hypot(x - (x1 + x2) / 2, y - (y1 + y2) / 2)).astype(np.float32), 0.9


class TestMasks:
    frame = Frame(np.zeros((HEIGHT, WIDTH, 3), np.uint8), np.ones((HEIGHT, WIDTH), np.float32))

    @pytest.fixture
    def segmenter(self, monkeypatch, tmp_path):
        monkeypatch.setattr("depthfuse.labeling.sam.Sam", DiskSam)
        return BoxSegmenter(str(tmp_path))

    def segment_disks(self, segmenter, *disks, frame=frame):
        return segmenter.segment_boxes(frame, np.array([get_disk_box(*disk) for disk in disks], np.float32))

    @pytest.mark.parametrize("scale", [1, 4])
    def test_mask_of_a_crop_is_in_image_coordinates(self, segmenter, scale):
        shape = (HEIGHT * scale, WIDTH * scale)
        frame = Frame(np.zeros((*shape, 3), np.uint8), np.ones(shape, np.float32))
        disk = np.array([380, 130, 90]) * scale
        (result,) = self.segment_disks(segmenter, disk, frame=frame)
        assert result.mask.box == pytest.approx(get_disk_box(*disk), abs=1)

    def test_confident_pixels_without_depth_remain(self, segmenter):
        frame = replace(self.frame, depth_m=(~draw_disk(200, 120, 20)).astype(np.float32))
        (result,) = self.segment_disks(segmenter, (200, 120, 50), frame=frame)
        assert compute_iou(result, draw_disk(200, 120, 50)) > 0.98

    def test_overlap_goes_to_the_higher_logit(self, segmenter):
        left, _ = self.segment_disks(segmenter, (200, 120, 50), (260, 120, 50))
        assert compute_iou(left, draw_disk(200, 120, 50) & (np.arange(WIDTH) < 230)) > 0.99

    def test_nested_mask_keeps_its_pixels(self, segmenter):
        _, inner = self.segment_disks(segmenter, (200, 120, 90), (200, 120, 30))
        assert compute_iou(inner, draw_disk(200, 120, 30)) > 0.98

    @pytest.mark.parametrize("box", [[10, 10, 10, 10], [WIDTH + 5, 0, WIDTH + 50, 40]])
    def test_box_without_pixels_has_no_mask(self, segmenter, box):
        assert segmenter.segment_boxes(self.frame, np.array([box], np.float32)) == [None]

    @pytest.mark.parametrize(
        ("width", "radius", "changes", "expected_sizes"),
        [
            (640, 50, {}, [512, 512]),
            (640, 4, {}, [1024, 512]),
            (640, 50, {"depth_m": None}, [1024]),
            (640, 50, {"depth_m": np.zeros((HEIGHT, 640), np.float32)}, [1024]),
            (640, 50, {"depth_origin": "estimated"}, [1024]),
            (512, 50, {"depth_m": None}, [512]),
            (512, 4, {"depth_m": None}, [672]),
        ],
    )
    def test_input_sizes(self, segmenter, width, radius, changes, expected_sizes):
        frame = Frame(np.zeros((HEIGHT, width, 3), np.uint8), np.ones((HEIGHT, width), np.float32))
        self.segment_disks(segmenter, (200, 120, radius), frame=replace(frame, **changes))
        assert segmenter._sam.sizes == expected_sizes


class TestDepthShading:
    box = (20, 20, 80, 80)

    def test_colors_of_a_plane_at_45_degrees(self):
        slopes = np.arange(-50, 51, dtype=np.float32) / 500
        shading = DepthShading(np.tile(1 / (1 - slopes), (100, 1)), 500)  # the plane z = 1 + x
        color = shading.blend_with(np.zeros((100, 101, 3), np.uint8))[50, 50]
        np.testing.assert_allclose(color, (np.array([0.5**0.5, 0, 0.5**0.5]) + 1) * 255 / 4, atol=1)

    @pytest.mark.parametrize(("noise_m", "expected"), [(0.001, True), (0.03, False)])
    def test_noisy_depth_is_unreliable(self, noise_m, expected):
        depth_m = np.random.default_rng(0).normal(1, noise_m, (100, 100)).astype(np.float32)
        assert DepthShading(depth_m, 500).is_reliable(self.box) is expected

    def test_hole_is_unreliable(self):
        depth_m = np.pad(np.zeros((50, 50), np.float32), 25, constant_values=1)
        assert not DepthShading(depth_m, 500).is_reliable(self.box)


def test_pretrained_model_finds_an_object_that_only_depth_shows():
    try:
        segmenter = BoxSegmenter()
    except DepthfuseError as error:
        pytest.skip(str(error))
    triangle = cv2.fillPoly(np.zeros((HEIGHT, WIDTH), np.uint8), [np.array([[150, 50], [300, 190], [150, 190]])], 1) > 0
    table_m = np.linspace(1.3, 0.9, HEIGHT, dtype=np.float32)[:, None]
    frame = Frame(np.full((HEIGHT, WIDTH, 3), 128, np.uint8), np.where(triangle, np.float32(0.8), table_m))
    (result,) = segmenter.segment_boxes(frame, np.array([[150, 50, 301, 191]], np.float32))
    assert compute_iou(result, triangle) > 0.9

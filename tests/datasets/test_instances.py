"""Instance masks from outlines, and the selection of the task instance."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import ValidatedDataset, encode_rle, expand_masks, write_file
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from scenes import edit_json, generate_scene, save_image, write_dataset

import depthfuse
from depthfuse.datasets.annotations import rasterize
from depthfuse.datasets.annotations.base import Annotation, ImageAnnotations
from depthfuse.datasets.annotations.bitmaps import resize_bitmap
from depthfuse.datasets.class_subsets import select_classes
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.io.orientation import resize_nearest
from depthfuse.structures import Bitmap, BoxAnnotations, Frame
from depthfuse.visualization.previews import draw_annotations

HEIGHT = 30
WIDTH = 40
EXIF_ORIENTATION = 0x0112
LARGE = [2, 2, 30, 4, 12, 25]
SMALL = [10, 5, 38, 12, 20, 18]  # overlaps LARGE
CORNER = [33, 20, 39, 22, 35, 29]  # overlaps neither
OUTLINED_PARTS = ("masks", "annotations", "outlines")


def rasterize_with_pycocotools(*polygons):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(list(polygons), HEIGHT, WIDTH))).astype(bool)


def write_image(scale=1, **options):
    save_image(Path("data/images/1.png"), np.zeros((scale * HEIGHT, scale * WIDTH, 3), np.uint8), **options)


def write_coco(*records):
    document = {
        "images": [{"id": 1, "file_name": "1.png", "width": WIDTH, "height": HEIGHT}],
        "annotations": [{"image_id": 1, "category_id": 1, **record} for record in records],
        "categories": [{"id": 1, "name": "cup"}],
    }
    write_file("data/annotations.json", document)


def write_labelme(*shapes):
    """Write (label, polygon, group id) shapes."""
    shapes = [
        {"label": label, "points": np.reshape(polygon, (-1, 2)).tolist(), "group_id": group_id}
        for label, polygon, group_id in shapes
    ]
    write_file("data/images/1.json", {"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH})


def write_cvat(shapes):
    image = f'<image name="1.png" width="{WIDTH}" height="{HEIGHT}">{shapes}</image>'
    write_file("data/annotations.xml", f"<annotations>{image}</annotations>")


def build_cvat_polygon(polygon, attributes):
    points = ";".join(f"{x},{y}" for x, y in np.reshape(polygon, (-1, 2)))
    return f'<polygon label="cup" points="{points}" {attributes}/>'


def read_masks():
    dataset = open_dataset("data", DatasetReadOptions(), Diagnostics()).select_tasks(["detect", "instance"])
    return expand_masks(dataset.read(dataset.samples[0]))


@given(
    st.lists(st.lists(st.tuples(st.floats(-9, 49), st.floats(-9, 39)), min_size=3, max_size=6), min_size=1, max_size=3)
)
def test_polygons_match_pycocotools(vertices):
    polygons = [np.ravel(points).tolist() for points in vertices]
    annotations = ImageAnnotations([Annotation("cup", (0, 0, 1, 1), segmentation=polygons)])
    (mask,) = rasterize.rasterize_instances(annotations, (HEIGHT, WIDTH), [0])
    np.testing.assert_array_equal(mask.expand_to((HEIGHT, WIDTH)), rasterize_with_pycocotools(*polygons))


@given(st.integers(0, 1000), st.tuples(st.integers(1, 90), st.integers(1, 90)))
def test_resizing_a_bitmap_equals_resizing_its_image(seed, new_shape):
    bitmap = Bitmap(np.random.default_rng(seed).random((9, 13)) < 0.5, left=seed % 27, top=seed % 21)
    expected = resize_nearest(bitmap.expand_to((HEIGHT, WIDTH)).view(np.uint8), new_shape)
    np.testing.assert_array_equal(resize_bitmap(bitmap, (HEIGHT, WIDTH), new_shape).expand_to(new_shape), expected)


class TestFormats:
    @pytest.fixture(autouse=True)
    def image(self):
        write_image()

    def test_coco_masks_may_overlap(self):
        expected = [rasterize_with_pycocotools(LARGE), rasterize_with_pycocotools(SMALL)]
        write_coco({"segmentation": [LARGE]}, {"segmentation": encode_rle(expected[1])})
        np.testing.assert_array_equal(read_masks(), expected)

    def test_crowd_has_a_mask(self):
        write_coco({"segmentation": [LARGE]}, {"segmentation": [SMALL], "iscrowd": 1})
        np.testing.assert_array_equal(read_masks()[1], rasterize_with_pycocotools(SMALL))

    def test_box_without_an_outline_has_no_mask(self):
        write_coco({"bbox": [1, 1, 5, 5]}, {"segmentation": [LARGE]})
        assert read_masks()[0] is None

    def test_mask_of_a_dropped_box_is_dropped(self):
        write_coco({"segmentation": [[50, 50, 60, 50, 55, 60]]}, {"segmentation": [LARGE]})
        np.testing.assert_array_equal(read_masks(), [rasterize_with_pycocotools(LARGE)])

    def test_yolo_polygon_is_scaled_to_the_image(self):
        write_file("data/labels/1.txt", "0 0.25 0.1 0.75 0.2 0.5 0.9\n")
        np.testing.assert_array_equal(read_masks(), [rasterize_with_pycocotools([10, 3, 30, 6, 20, 27])])

    def test_labelme_group_is_one_mask(self):
        write_labelme(("cup", LARGE, 1), ("cup", CORNER, 1))
        np.testing.assert_array_equal(read_masks(), [rasterize_with_pycocotools(LARGE, CORNER)])

    @pytest.mark.parametrize("label", ["cup", "_background_"])
    def test_later_labelme_shape_covers_an_earlier_one(self, label):
        write_labelme(("cup", SMALL, None), (label, LARGE, None))
        expected = rasterize_with_pycocotools(SMALL) & ~rasterize_with_pycocotools(LARGE)
        np.testing.assert_array_equal(read_masks()[0], expected)

    def test_fully_covered_object_has_no_mask(self):
        write_labelme(("cup", LARGE, None), ("cup", LARGE, None))
        assert read_masks()[0] is None

    def test_higher_cvat_z_order_covers_a_lower_one(self):
        write_cvat(build_cvat_polygon(LARGE, 'z_order="1"') + build_cvat_polygon(SMALL, 'z_order="0"'))
        large = rasterize_with_pycocotools(LARGE)
        np.testing.assert_array_equal(read_masks(), [rasterize_with_pycocotools(SMALL) & ~large, large])

    def test_cvat_group_joins_a_polygon_and_a_mask(self):
        mask = '<mask label="cup" rle="4, 2" left="35" top="25" width="3" height="2" group_id="4"/>'
        write_cvat(build_cvat_polygon(LARGE, 'group_id="4"') + mask)
        expected = rasterize_with_pycocotools(LARGE)
        expected[26, 36:38] = True
        np.testing.assert_array_equal(read_masks(), [expected])

    def test_masks_over_the_area_limit_are_an_error(self, monkeypatch):
        monkeypatch.setattr(rasterize, "MAX_TOTAL_MASK_AREA_PX", 2 * HEIGHT * WIDTH)
        write_coco(*[{"segmentation": encode_rle(np.ones((HEIGHT, WIDTH), bool))}] * 3)
        assert "instance masks whose boxes total over the limit" in ValidatedDataset("data").errors


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_mask_follows_the_orientation_and_the_size_of_the_image(orientation):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = orientation
    write_image(scale=2, exif=exif)
    write_coco({"segmentation": [LARGE]})
    stored_mask = rasterize_with_pycocotools(LARGE).repeat(2, axis=0).repeat(2, axis=1)
    with Image.open(save_image(Path("expected.png"), stored_mask, exif=exif)) as image:
        np.testing.assert_array_equal(read_masks(), [ImageOps.exif_transpose(image)])


class TestTaskSelection:
    @pytest.fixture
    def root(self):
        return write_dataset(Path("scenes"), parts=OUTLINED_PARTS)

    def test_outlines_add_the_task(self, root):
        assert ValidatedDataset(root).validation.tasks == ("segment", "detect", "instance")

    def test_resumed_run_of_an_older_release_keeps_its_tasks(self, root):
        assert ValidatedDataset(root, is_legacy_run=True).validation.tasks == ("segment", "detect")

    def test_other_tasks_read_no_masks(self, root):
        assert ValidatedDataset(root, tasks=("detect",)).read_frames()[0].boxes.masks is None

    def test_outlines_only_in_val_do_not_add_the_task(self, root):
        edit_json(root / "annotations/train.json", remove_outlines)
        assert ValidatedDataset(root).validation.tasks == ("segment", "detect")

    @pytest.mark.parametrize(
        ("outline_count", "tasks", "is_selected"), [(4, (), True), (3, (), False), (1, ("detect", "instance"), True)]
    )
    def test_task_needs_a_request_or_most_of_the_six_outlines(self, root, outline_count, tasks, is_selected):
        edit_json(root / "annotations/train.json", partial(remove_outlines, start_index=outline_count))
        assert ("instance" in ValidatedDataset(root, tasks=tasks).validation.tasks) == is_selected

    def test_few_outlines_cause_a_warning(self, root):
        edit_json(root / "annotations/train.json", partial(remove_outlines, start_index=1))
        assert "has outlines for only 1 of the 6 objects" in ValidatedDataset(root).warnings

    def test_objects_without_outlines_cause_a_warning(self, root):
        edit_json(root / "annotations/val.json", remove_outlines)
        assert "has no outline for 4 of the 4 objects in its val frames" in ValidatedDataset(root).warnings

    def test_rectangular_polygons_do_not_add_the_task(self):
        write_image()
        write_labelme(("cup", [2, 2, 9, 2, 9, 8, 2, 8], None))
        assert "instance" not in ValidatedDataset("data").validation.tasks

    def test_requesting_it_without_outlines_is_an_error(self):
        root = write_dataset(Path("scenes"), parts=("masks", "annotations"))
        assert "has no outlines for the task instance" in ValidatedDataset(root, tasks=("detect", "instance")).errors

    def test_class_subset_keeps_the_masks_of_its_classes(self, root):
        dataset = select_classes(ValidatedDataset(root).dataset, ["near thing"], ["detect", "instance"])
        np.testing.assert_array_equal(expand_masks(dataset.read(dataset.samples[0])), [generate_scene(0).mask == 2])

    def test_check_counts_the_masks(self, root):
        assert depthfuse.check(root)["instance_masks"] == {"train": 6, "val": 4}


def remove_outlines(document, start_index=0):
    for annotation in document["annotations"][start_index:]:
        del annotation["segmentation"]


def test_preview_gives_objects_of_one_class_different_colors():
    masks = tuple(Bitmap(np.ones((480, 320), bool), left=left) for left in (0, 320))
    boxes_xyxy = np.array([[0, 0, 320, 480], [320, 0, 640, 480]], np.float32)
    boxes = BoxAnnotations(boxes_xyxy, np.zeros(2, np.int64), np.zeros(2, bool), masks)
    preview = draw_annotations(Frame(np.zeros((480, 640, 3), np.uint8), boxes=boxes), {"cup": (255, 0, 0)}, ["cup"])
    assert preview.getpixel((160, 240)) != preview.getpixel((480, 240))

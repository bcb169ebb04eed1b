"""The `check` command: its JSON, text and HTML reports, and the validation of the depth unit."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from dataset_writers import write_file, write_images
from scenes import edit_json, generate_scene, load_image, save_image, write_dataset

import depthfuse
from depthfuse.inference.demo import load_sample_pair
from depthfuse.inference.depth_unit_check import UnitEvidence

MARKUP = "<img src=x onerror=alert(1)>&amp;{{7*7}}"
SCRIPT_MARKUP = "</table><script>alert(2)</script>"
MARKUP_FILE_NAME = "a' onload='alert(3) &lt;.png"


@pytest.fixture
def root():
    return write_dataset(Path("data"))


def get_errors(report):
    return [record["problem"] for record in report["problems"] if record["severity"] == "error"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """The report on a valid dataset in which half of one of the five depth maps is invalid."""
    root = write_dataset(tmp_path_factory.mktemp("data"))
    depth_mm = load_image(root / "depth/val/0.png")
    depth_mm[:42] = 0
    save_image(root / "depth/val/0.png", depth_mm)
    return depthfuse.check(root, depth_unit="mm", out=tmp_path_factory.mktemp("report"))


def test_valid_dataset_exits_with_0_and_prints_the_report_as_json(run_command, report):
    result = run_command("check", report["data"], "--depth-unit", "mm", "--json")
    assert result.exit_code == 0
    printed_report = json.loads(result.stdout)
    assert printed_report["ok"] is True
    assert Path(printed_report["page"]).is_file()
    # The summary names flags in one report, and parameters in the other.
    assert printed_report | {"page": report["page"], "summary": report["summary"]} == report


def test_report_has_the_tasks_and_the_void_value(report):
    assert report["tasks"] == ["segment", "detect", "depth"]
    assert report["void"] == 255


def test_report_counts_the_frames_of_each_split(report):
    assert report["splits"]["val"] == {"frames": 2, "with_depth": 2, "with_masks": 2, "with_boxes": 2}


def test_report_has_the_depth_statistics(report):
    assert report["depth"] == {"unit": "mm", "assumed": False, "min_m": 1, "median_m": 4, "max_m": 4, "holes": 0.1}


def test_report_counts_the_pixels_of_each_class(report):
    expected_counts = sum(np.bincount(generate_scene(index).mask.ravel()) for index in range(3))
    assert [entry["pixels"]["train"] for entry in report["mask_classes"]] == expected_counts.tolist()


def test_report_counts_the_boxes_of_each_class(report):
    assert report["box_classes"][1] == {"id": 90, "name": "near thing", "boxes": {"train": 3, "val": 2}}


@pytest.fixture
def invalid_root(root):
    (root / "images/train/1.png").write_bytes(b"")
    (root / "annotations/val.json").write_text("{")
    (root / "classes.txt").write_text("wall\nred\x1b[2J\n")
    return root


def test_errors_exit_with_2_and_are_printed_with_file_and_fix(run_command, invalid_root):
    result = run_command("check", invalid_root, "--depth-unit", "mm")
    assert result.exit_code == 2
    for expected in ("1.png is truncated", "as PNG or JPEG", "val.json is invalid", "--void 2", r"red\x1b[2J"):
        assert expected in result.stdout


def test_errors_are_counted_in_the_json_report(run_command, invalid_root):
    result = run_command("check", invalid_root, "--depth-unit", "mm", "--json")
    assert result.exit_code == 2
    assert json.loads(result.stdout)["errors"] == 6


def test_check_does_not_modify_the_dataset(run_command, invalid_root):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in invalid_root.rglob("*")}

    original_times = get_modification_times()
    run_command("check", invalid_root, "--depth-unit", "mm")
    assert get_modification_times() == original_times


def test_directory_without_images_gets_a_report(run_command):
    Path("empty").mkdir()
    result = run_command("check", "empty", "--json")
    assert result.exit_code == 2
    assert get_errors(json.loads(result.stdout)) == ["has no color images."]


def write_sample_pair(encode_depth):
    """Write a dataset of the demo's real image, with `encode_depth(depth_m)` as its 16-bit depth map."""
    rgb, depth_m = load_sample_pair()
    save_image(Path("data/rgb/0.jpg"), rgb)
    save_image(Path("data/depth/0.png"), encode_depth(depth_m).astype(np.uint16))
    return Path("data")


ENCODINGS = {
    "mm": lambda depth_m: 1000 * depth_m,
    "1/5000m": lambda depth_m: 5000 * depth_m,
    "disparity": lambda depth_m: np.where(depth_m > 0, 9000 / depth_m.clip(0.1), 0),
}
UNIT_ERRORS = [("1/5000m", "times the depth that is estimated"), ("disparity", "correlates negatively")]


def test_correct_assumed_unit_is_accepted(real_backbone, monkeypatch):
    # The sample's garage is at the limit of the domain. The tests on real data cover that limit.
    from_frame = UnitEvidence.from_frame
    monkeypatch.setattr(UnitEvidence, "from_frame", lambda *args: replace(from_frame(*args), domain_distance=0))
    assert get_errors(depthfuse.check(write_sample_pair(ENCODINGS["mm"]))) == []


@pytest.mark.parametrize(("encoding", "message"), UNIT_ERRORS)
def test_check_rejects_a_wrong_assumed_unit(real_backbone, encoding, message):
    errors = get_errors(depthfuse.check(write_sample_pair(ENCODINGS[encoding])))
    assert len(errors) == 1
    assert message in errors[0]


@pytest.mark.parametrize(("encoding", "message"), UNIT_ERRORS)
def test_train_rejects_a_wrong_assumed_unit(real_backbone, encoding, message):
    root = write_sample_pair(ENCODINGS[encoding])
    with pytest.raises(depthfuse.DepthfuseError, match=message):
        depthfuse.train(root)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_explicit_unit_is_not_compared_with_the_estimate(real_backbone, encoding):
    assert depthfuse.check(write_sample_pair(ENCODINGS[encoding]), depth_unit="mm")["ok"]


def test_unconfirmed_unit_is_reported_together_with_the_statistics(real_backbone, root):
    (root / "dataset.yaml").unlink()
    report = depthfuse.check(root)
    assert "without a stated unit" in get_errors(report)[0]
    assert report["depth"]["median_m"] == 4


@pytest.fixture(scope="module")
def page_and_events(browser, tmp_path_factory):
    """The HTML report on a dataset with markup in its names, loaded from a copy, and the events during loading."""
    root = write_dataset(tmp_path_factory.mktemp("data"))
    write_file(root / "classes.txt", f"wall\n{MARKUP}\n{SCRIPT_MARKUP}")
    for path in root.glob("annotations/*"):
        edit_json(path, lambda coco: coco["categories"][0].update(name=f'"{MARKUP}'))
    write_images(root, f"images/train/{MARKUP_FILE_NAME}", mask=f"masks/train/{MARKUP_FILE_NAME}", frames=[("", 7)])
    report = depthfuse.check(root, depth_unit="mm", out=tmp_path_factory.mktemp("report"))
    page_copy = Path(shutil.copy(report["page"], tmp_path_factory.mktemp("copy")))

    page = browser.new_page(viewport={"width": 400, "height": 800})
    events = []
    for event in ("dialog", "pageerror", "console", "request"):
        page.on(event, lambda _, event=event: events.append(event))
    page.goto(page_copy.as_uri())
    return page, events


def test_html_report_is_self_contained(page_and_events):
    page, events = page_and_events
    assert events == ["request"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [640] * 11


def test_html_report_escapes_class_and_file_names(page_and_events):
    page, _ = page_and_events
    assert page.locator("#mask-classes td:first-child").all_inner_texts() == ["wall", MARKUP, SCRIPT_MARKUP]
    assert page.locator("#box-classes td").first.inner_text() == f'"{MARKUP}'
    assert f"{MARKUP_FILE_NAME} has no depth" in page.locator(".card").all_inner_texts()[1]
    assert page.locator("script, [onerror], [onload]").count() == 0


def test_html_report_fits_a_narrow_viewport(page_and_events):
    page, _ = page_and_events
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

"""The HTML reports of `train`, `eval` and `compare`, in a browser."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from run_support import read_config
from scenes import edit_json, load_image, save_image, write_dataset

MARKUP = '"></svg><img src=x onerror=alert(1)>{{7*7}}'
VIEWPORT_WIDTH = 400


@pytest.fixture
def open_report(browser):
    """Return a function that opens a copy of a report on a narrow screen, and verifies that it is self-contained."""

    def open_page(path):
        page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 800})
        events = []
        for event in ("dialog", "pageerror", "console", "request"):
            page.on(event, lambda _, event=event: events.append(event))
        page.goto(Path(shutil.copy(path, "copy.html")).resolve().as_uri())
        assert events == ["request"]
        assert page.locator("script, [onerror], [onload]").count() == 0
        assert set(page.evaluate("[...document.images].map(image => image.naturalWidth)")) == {640}
        assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT_WIDTH
        return page

    return open_page


def read_table(page, selector):
    """Return the text of each cell, by row, without the header."""
    return [row.locator("td").all_text_contents() for row in page.locator(f"{selector} tr").all()[1:]]


def test_the_training_report_has_the_scores(open_report, trained_model_directory):
    page = open_report(trained_model_directory / "report.html")
    miou = read_config(trained_model_directory)["scores"]["miou"]
    assert f"{miou:.3f}" in page.locator("#scores").inner_text()
    assert page.locator("#precision figcaption").all_inner_texts() == ["Mean of all classes", "red thing", "near thing"]
    assert [row[0] for row in read_table(page, "#distances")] == ["1 to 1.5 m", "2 to 3 m", "4 to 6 m"]


def test_the_training_report_lists_depth_after_the_other_tasks(open_report, trained_model_directory):
    page = open_report(trained_model_directory / "report.html")
    assert "delta1" not in page.locator("#scores").inner_text()
    assert "delta1" in page.locator("#depth-scores").inner_text()


def test_the_box_confusion_matrix_has_a_row_for_each_class_and_the_background(open_report, trained_model_directory):
    rows = read_table(open_report(trained_model_directory / "report.html"), ".matrix.boxes")
    row_sums = [sum(int(cell or 0) for cell in row) for row in rows]
    assert row_sums[:-1] == [12, 12]  # each validation frame has one object of each class


def test_the_training_report_plots_a_falling_loss(open_report, trained_model_directory):
    page = open_report(trained_model_directory / "report.html")
    points = page.locator("#training polyline").first.get_attribute("points").split()
    y_positions = [float(point.split(",")[1]) for point in points]
    assert len(y_positions) == 301  # the last of 300 steps is repeated
    assert y_positions[0] < y_positions[-1]  # SVG's y axis points down


def test_the_evaluation_report_exposes_a_mislabeled_frame(
    open_report, run_command, trained_model_directory, scene_dataset
):
    data = shutil.copytree(scene_dataset, Path("data"))
    correct_mask = load_image(data / "masks/val/7.png")
    save_image(data / "masks/val/7.png", np.full_like(correct_mask, 2))
    result = run_command("eval", trained_model_directory, data, "--json")
    page = open_report("runs/eval/report.html")
    assert result.exit_code == 0
    assert page.locator(".worst code").first.inner_text() == "7.png"
    assert page.locator(".worst").count() == 6
    near_pixel_count = json.loads(result.stdout)["mask_classes"]["near thing"]["pixels"]
    expected_percentage = 100 * (correct_mask == 0).sum() / near_pixel_count
    assert int(read_table(page, ".matrix.pixels")[2][0]) == pytest.approx(expected_percentage, abs=5)


@pytest.mark.usefixtures("pytorch_backend")
def test_the_comparison_report_has_the_summary_and_escapes_names(open_report, run_command, tiny_settings):
    data = write_dataset(Path("data"), train_count=4, val_count=4)
    (data / "classes.txt").write_text(f"wall\n{MARKUP}\nnear thing")
    for path in data.glob("annotations/*"):
        edit_json(path, lambda coco: coco["categories"][0].update(name=MARKUP))
    set_flags = [f"--set={key}={value}" for key, value in tiny_settings.items()]
    result = run_command("compare", data, "--seeds", 2, "--epochs", 2, "--depth-unit", "mm", *set_flags)
    assert result.exit_code == 0
    report = json.loads(Path("runs/compare/compare.json").read_text())
    page = open_report("runs/compare/report.html")
    assert page.locator("#summary p").all_inner_texts() == report["verdict"]
    assert report["verdict"][0] in result.stdout
    assert read_table(page, "#miou")[2][3] == f"{100 * report['models'][2]['gains']['miou']['gain']:+.1f}"
    assert read_table(page, "#miou-classes")[1][0] == MARKUP
    assert page.locator("#precision figcaption").nth(1).text_content() == MARKUP
    assert min(float(row[2]) for row in read_table(page, "#time")) > 0

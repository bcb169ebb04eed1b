"""Measures `label`: the IoU of its masks, and the accuracy of models that are trained on its output.

The dataset has OSD's layout: COCO outlines, depth in millimeters, and camera.json. Steps whose results exist in the
output directory are reused, with their recorded durations. Run `five` on an idle machine.
"""

import argparse
import json
import shutil
from collections.abc import Collection
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from tables import format_percent, print_header, print_row
from timing import build_set_flags, run_command

import depthfuse

_LABELED_FRAME_COUNT = 5


class Experiment:
    """Runs commands into subdirectories of `options.out`, and records their durations."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.durations_s: dict[str, float] = {}
        self.cpu_times_s: dict[str, float] = {}

    def run_step(self, name: str, *arguments: object) -> Path:
        """Run a command unless it has finished before, and return its output directory."""
        directory = self.options.out / name
        record_path = self.options.out / f"{name}.json"
        if not record_path.exists():
            shutil.rmtree(directory, ignore_errors=True)
            flags = ("--threads", self.options.threads, "--out", directory)
            result = run_command(*arguments, *flags, cache_directory=self.options.out / "cache", show_stderr=True)
            record_path.write_text(json.dumps([result.duration_s, result.cpu_time_s]))
        self.durations_s[name], self.cpu_times_s[name] = json.loads(record_path.read_text())
        return directory

    def copy_split(self, name: str, split: str, kinds: Collection[str] = ("images", "depth")) -> Path:
        """Copy one split's files without annotations to the dataset `name`, and return that directory."""
        directory = self.options.out / name
        for kind in kinds:
            (directory / kind / split).mkdir(parents=True, exist_ok=True)
            for path in (self.options.data / kind / split).iterdir():
                shutil.copyfile(path, directory / kind / split / path.name)
        shutil.copyfile(self.options.data / "camera.json", directory / "camera.json")
        (directory / "dataset.yaml").write_text("depth_unit: mm\n" if "depth" in kinds else "depth: none\n")
        (directory / "annotations").mkdir(exist_ok=True)
        return directory

    def write_boxes(self, directory: Path, split: str, stems: Collection[str] | None = None) -> None:
        """Write the human boxes of the frames `stems`, or of all, without outlines. As in CVAT, all are listed."""
        document = json.loads((self.options.data / f"annotations/{split}.json").read_text())
        image_ids = {
            item["id"] for item in document["images"] if stems is None or Path(item["file_name"]).stem in stems
        }
        document["annotations"] = [
            {key: value for key, value in item.items() if key != "segmentation"}
            for item in document["annotations"]
            if item["image_id"] in image_ids
        ]
        (directory / f"annotations/{split}.json").write_text(json.dumps(document))
        if stems is not None:  # as `extract` writes it
            with (directory / "dataset.yaml").open("a") as file:
                file.write("partially_annotated: true\n")

    def print_accuracy(self, runs: dict[str, Path]) -> None:
        """Print each run's scores against the human masks."""
        print_header("Trained on", "Steps", "Mask AP", "Mask AP50", "Box AP50")
        for label, directory in runs.items():
            options = self.options
            scores = depthfuse.evaluate(
                directory, options.data, split=options.split, depth_unit="mm", threads=options.threads
            )
            steps = read_training_record(directory)["steps_done"]
            print_row(label, steps, *(format_percent(scores[key]) for key in ("mask_ap", "mask_ap50", "ap50")))


def read_training_record(run_directory: Path) -> dict:
    return json.loads((run_directory / "model/config.json").read_text())["training"]


def build_equal_flags(run_directory: Path, frame_ratio: float = 1) -> list[str]:
    """Return the flags for as many steps and views as a finished run, which had `frame_ratio` times the frames."""
    training = read_training_record(run_directory)
    view_count = round(training["views"] * frame_ratio)
    return build_set_flags({"steps": training["steps_done"], "views": view_count, "min_pasted_views": 0})


def compute_mask_ious(true_path: Path, labeled_path: Path) -> list[float]:
    """Return each true object's IoU with the mask that was made from its box."""
    true = COCO(true_path)
    labeled = COCO(labeled_path)

    def get_key(dataset: COCO, item: dict) -> tuple:
        return Path(dataset.imgs[item["image_id"]]["file_name"]).name, *np.round(item["bbox"])

    masks = {get_key(labeled, item): labeled.annToMask(item) for item in labeled.anns.values() if item["segmentation"]}
    pairs = ((true.annToMask(item), masks.get(get_key(true, item), 0)) for item in true.anns.values())
    return [(true_mask & mask).sum() / (true_mask | mask).sum() for true_mask, mask in pairs]


def measure_masks(experiment: Experiment) -> None:
    """Print the IoU of the masks from the true boxes, with and without depth."""
    split = experiment.options.split
    rows = []
    for label, kinds in {"Color and depth": ("images", "depth"), "Color only": ("images",)}.items():
        name = f"{split}-{kinds[-1]}"
        source = experiment.copy_split(name, split, kinds)
        experiment.write_boxes(source, split)
        labeled = experiment.run_step(f"{name}-masks", "label", source)
        true_path = experiment.options.data / f"annotations/{split}.json"
        ious = compute_mask_ious(true_path, labeled / f"annotations/instances_{split}.json")
        frame_cpu_time_s = experiment.cpu_times_s[labeled.name] / len(list((source / "images" / split).iterdir()))
        rows.append((label, len(ious), f"{np.mean(ious):.3f}", f"{frame_cpu_time_s:.1f} s"))
    print_header("Input", "Objects", "Mean IoU", "CPU time per frame, with start-up")
    for row in rows:
        print_row(*row)


def measure_boxes(experiment: Experiment) -> None:
    """Compare training on the human masks with training on `label`'s, for equal steps and views."""
    data = experiment.options.data
    human = experiment.run_step("human", "train", data, "--depth-unit", "mm", "--minutes", 10)
    source = experiment.copy_split("boxes", "train")
    experiment.write_boxes(source, "train")
    # Both runs have the same validation frames, so that neither holds out training frames.
    experiment.copy_split("boxes", "val")
    shutil.copyfile(data / "annotations/val.json", source / "annotations/val.json")
    labeled = experiment.run_step("boxes-masks", "label", source)
    run = experiment.run_step("boxes-run", "train", labeled, *build_equal_flags(human))
    experiment.print_accuracy({"Human masks": human, "Human boxes and `label`": run})


def measure_five_frames(experiment: Experiment) -> None:
    """Select five frames, draw their boxes, train, label the other frames and train again."""
    first_minutes, second_minutes = experiment.options.minutes
    source = experiment.copy_split("five", "train")
    selected = experiment.run_step(
        "five-selection", "extract", source / "images/train", "--frames", _LABELED_FRAME_COUNT
    )
    records = map(json.loads, (selected / "frames.jsonl").read_text().splitlines())
    experiment.write_boxes(source, "train", {Path(record["source"]).stem for record in records})
    labeled = experiment.run_step("five-masks", "label", source)
    first = experiment.run_step("five-run", "train", labeled, "--minutes", first_minutes)
    proposed = experiment.run_step("five-proposals", "label", labeled, "--model", first)
    second = experiment.run_step("five-proposals-run", "train", proposed, "--minutes", second_minutes, "--init", first)
    print_header("Step", "Time")
    for name, duration_s in {**experiment.durations_s, "Total": sum(experiment.durations_s.values())}.items():
        print_row(name, f"{duration_s:.0f} s")
    frame_ratio = len(list((source / "images/train").iterdir())) / _LABELED_FRAME_COUNT
    control_flags = ("--init", first, *build_equal_flags(second, frame_ratio))
    control = experiment.run_step("five-control-run", "train", labeled, *control_flags)
    experiment.print_accuracy(
        {"Five frames": first, "Then those frames again": control, "Then `label --model`": second}
    )


def main() -> None:
    measurements = {"masks": measure_masks, "boxes": measure_boxes, "five": measure_five_frames}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", default="val", help="the split to evaluate on")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--minutes", type=float, nargs=2, default=(7, 11), help="of the two runs of `five`")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    measurements[options.measurement](Experiment(options))


if __name__ == "__main__":
    main()

"""Measures each recipe's training throughput and peak memory, on a few NYUv2 frames. Run it on an idle machine.

The papers' networks have random weights, which affects neither.
"""

import argparse
import json
import tempfile
from pathlib import Path

from inputs import FRAME_DIRECTORIES, format_size
from patched_command import report_step_time
from tables import print_header, print_row
from timing import build_set_flags, run_command

from depthfuse.config.recipe import Recipe
from depthfuse.config.recipe_loader import get_recipe_names, load_recipe
from depthfuse.models.vit.config import VitRecipe

FRAME_COUNT = 8  # in each of train and val
FRAME_STRIDE = 12
CPU_STEP_COUNT = 5
CACHED_CPU_STEP_COUNT = 15
GPU_STEP_COUNT = 90
# Each recipe receives those of these keys that it has.
COMMON_SETTINGS = {"views": 1, "pretrained": False, "depth_pretrained": False, "pretrain": False}


def write_subset(nyuv2_directory: Path, output_directory: Path) -> None:
    """Write symbolic links to `FRAME_COUNT` frames of train and of val, and those frames' annotations."""
    nyuv2_directory = nyuv2_directory.resolve()
    (output_directory / "annotations").mkdir(parents=True)
    (output_directory / "classes.txt").symlink_to(nyuv2_directory / "classes.txt")
    for split in ("train", "val"):
        annotation_path = Path("annotations", f"{split}.json")
        coco = json.loads((nyuv2_directory / annotation_path).read_text())
        images = coco["images"][::FRAME_STRIDE][:FRAME_COUNT]
        image_ids = {image["id"] for image in images}
        annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] in image_ids]
        subset = {**coco, "images": images, "annotations": annotations}
        (output_directory / annotation_path).write_text(json.dumps(subset))
        for name in FRAME_DIRECTORIES:
            (output_directory / name / split).mkdir(parents=True)
            for image in images:
                path = next(nyuv2_directory.glob(f"{name}/{split}/{Path(image['file_name']).stem}.*"))
                (output_directory / name / split / path.name).symlink_to(path)


def build_settings_by_label(recipe: Recipe, is_cpu: bool) -> dict[str, dict[str, object]]:
    """Return the settings of each table row for `recipe`. On a CPU, a ViT recipe has one row for each `mode`."""
    settings: dict[str, object] = {key: value for key, value in COMMON_SETTINGS.items() if hasattr(recipe, key)}
    settings["steps"] = CPU_STEP_COUNT if is_cpu else GPU_STEP_COUNT
    if is_cpu and isinstance(recipe, VitRecipe):
        return {
            f"`{recipe.name}`, cached": settings | {"mode": "cached", "steps": CACHED_CPU_STEP_COUNT},
            f"`{recipe.name}`, live": settings | {"mode": "live"},
        }
    return {f"`{recipe.name}`": settings}


def benchmark_recipe(recipe: Recipe, data_directory: Path, device: str, thread_count: int) -> None:
    """Print the table rows of `recipe`. The runs and the cache are written next to `data_directory`."""
    work_directory = data_directory.parent
    flags = ["--recipe", recipe.name, "--depth-unit", "mm", "--threads", thread_count, "--device", device]
    for label, settings in build_settings_by_label(recipe, is_cpu=device == "cpu").items():
        arguments = [data_directory, *flags, *build_set_flags(settings), "--out", tempfile.mkdtemp(dir=work_directory)]
        result = run_command("train", *arguments, cache_directory=work_directory / "cache", patch=report_step_time)
        print_row(
            label,
            format_size(result.report["input_size"]),
            recipe.batch_size,
            f"{recipe.batch_size / result.report['step_s']:.2f}",
            f"{result.peak_memory_mb / 1000:.1f} GB",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nyuv2", type=Path)
    parser.add_argument("--recipes", nargs="+", default=get_recipe_names())
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    print_header("Recipe", "Input size", "Batch size", "Frames/s", "Peak memory")
    with tempfile.TemporaryDirectory() as directory:
        data_directory = Path(directory, "data")
        write_subset(options.nyuv2, data_directory)
        for name in options.recipes:
            benchmark_recipe(load_recipe(name), data_directory, options.device, options.threads)


if __name__ == "__main__":
    main()

"""Trains short runs with and without each measure against failing color, and scores them in each lighting."""

import argparse
from pathlib import Path

from tables import format_percent, print_header, print_row

import depthfuse

LIGHTINGS = ("original", "low", "black")
# Maps each variant to its recipe settings and its depth source.
VARIANTS = {
    "neither": ({"restore_color": False, "color_failure_probability": 0}, "auto"),
    "augmentation": ({"restore_color": False}, "auto"),
    "default": ({}, "auto"),
    "default-without-depth": ({}, "none"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with masks, and with depth in millimeters")
    parser.add_argument("out", type=Path)
    parser.add_argument("--recipe", default="realtime")
    parser.add_argument("--steps", type=int, default=520)
    parser.add_argument("--split", default="val")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()

    options = {"task": "segment", "depth_unit": "mm", "threads": arguments.threads}
    print_header("mIoU", *LIGHTINGS)
    for name in arguments.variants:
        settings, depth_source = VARIANTS[name]
        report = depthfuse.train(
            arguments.data,
            recipe=arguments.recipe,
            settings=settings | {"steps": arguments.steps},
            depth_source=depth_source,
            out=arguments.out / name,
            resume=True,
            **options,
        )
        scores = [
            depthfuse.evaluate(report["model"], arguments.data, split=arguments.split, lighting=lighting, **options)
            for lighting in LIGHTINGS
        ]
        print_row(name, *(format_percent(entry["miou"]) for entry in scores))


if __name__ == "__main__":
    main()

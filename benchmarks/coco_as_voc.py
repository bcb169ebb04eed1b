"""Writes a dataset.yaml with which `depthfuse eval` reads COCO's outlines as PASCAL VOC's 20 classes.

The source has YOLO polygons in labels/, and its splits and class names in config.yaml. Objects of the other classes
become background.
"""

import argparse
from pathlib import Path

import yaml

_SHARED_NAMES = (
    "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "dog", "horse", "person", "sheep", "train"
)  # fmt: skip
_VOC_NAME_BY_COCO_NAME = {name: name for name in _SHARED_NAMES} | {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="the YAML file, which is then the DATA of `eval`")
    options = parser.parse_args()
    config = yaml.safe_load((options.data / "config.yaml").read_text())
    # `merge` rejects a class without objects.
    rows = (row for path in options.data.glob("labels/*/*.txt") for row in path.read_text().splitlines())
    used_names = {config["names"][int(row.split()[0])] for row in rows}
    fields = {
        "path": str(options.data.resolve()),
        "train": config["train"],
        "val": config["val"],
        "names": {class_id: _VOC_NAME_BY_COCO_NAME.get(name, name) for class_id, name in config["names"].items()},
        "merge": {"background": sorted(used_names - _VOC_NAME_BY_COCO_NAME.keys())},
    }
    options.out.write_text(yaml.safe_dump(fields, sort_keys=False))


if __name__ == "__main__":
    main()

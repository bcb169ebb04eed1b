"""Measures how often a frame confirms a right or a wrong assumed depth unit, and how often an estimate has meters."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from tables import format_percent, print_header, print_row

from depthfuse.config.model_store import find_model
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.inference.backends import open_backend
from depthfuse.inference.depth_estimate import estimate_depth
from depthfuse.inference.depth_unit_check import UnitEvidence
from depthfuse.io.depth_units import DepthFormat

# The factor by which depth is too large if it is stored in each unit, and is read in the default unit of its dtype.
FACTOR_BY_UNIT = {"Right unit": 1, "0.25 mm": 4, "1/5000 m": 5, "0.1 mm": 10, "1/256 m": 0.256, "Feet": 1 / 0.3048}


def measure_dataset(path: Path, split: str, model_name: str) -> list[object]:
    """Return the table cells for `split` of the dataset at `path`, or for all its frames if it has no such split."""
    saved = find_model(model_name)
    backend = open_backend(saved, "cpu", None, saved.config.precision)
    dataset = open_dataset(path, DatasetReadOptions(depth_format=DepthFormat("mm")), Diagnostics())
    samples = dataset.select_splits([split]).samples or dataset.samples
    in_domain_flags = []
    evidence_list = []
    for sample in samples:
        frame = dataset.read(replace(sample, mask=None, boxes=None))
        estimate = estimate_depth(backend, saved, frame.rgb)
        in_domain_flags.append(estimate.is_in_domain)
        if frame.depth_m is not None:
            evidence_list.append(UnitEvidence.from_frame(frame, estimate))
    cells = [path.name, len(samples), format_percent(np.mean(in_domain_flags))]
    for factor in FACTOR_BY_UNIT.values():
        flags = [replace(evidence, ratio=factor * evidence.ratio).is_confirming for evidence in evidence_list]
        cells.append(format_percent(np.mean(flags) if flags else None))
    return cells


def main() -> None:
    """Print one row for each dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+", help="datasets with depth in millimeters, or without depth")
    parser.add_argument("--split", default="val")
    parser.add_argument("--model", default="indoor")
    options = parser.parse_args()
    print_header("Dataset", "Frames", "In the domain", *FACTOR_BY_UNIT)
    for path in options.data:
        print_row(*measure_dataset(path, options.split, options.model))


if __name__ == "__main__":
    main()

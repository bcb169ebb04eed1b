"""A digest of the files that a run reads, by which `--resume` detects that a finished run is out of date."""

import hashlib

from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.data_digest import describe_dataset
from depthfuse.datasets.dataset import UNSPLIT
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset, parse_split_names
from depthfuse.errors import DepthfuseError
from depthfuse.io.depth_units import DepthFormat
from depthfuse.options.choices import parse_tasks
from depthfuse.options.training_commands import CompareOptions
from depthfuse.progress import suppress_logging
from depthfuse.training.saved_options import ResumableOptions, to_path_list


def compute_data_digest(options: ResumableOptions, is_legacy_run: bool) -> str | None:
    """Return a digest of the run's frames, annotations and classes, or None if a dataset cannot be opened.

    It does not depend on the datasets' locations, on modification times, or on splits that the run does not use.
    """
    evaluation_split = options.split if isinstance(options, CompareOptions) else "val"
    sha256 = hashlib.sha256()
    try:
        read_options = DatasetReadOptions(
            splits=parse_split_names(f"{options.train_split}+val+{evaluation_split}"),
            tasks=parse_tasks(options.task),
            depth_format=DepthFormat.from_options(options),
            void=options.void,
            camera=options.camera,
            modality="any",
            is_legacy_run=is_legacy_run,
        )
        for path in to_path_list(options.data):
            with suppress_logging():  # the dataset's validation logs the same warnings
                dataset = open_dataset(path, read_options, Diagnostics(read_options.splits))
            if read_options.splits is not None:
                dataset = dataset.select_splits([*read_options.splits, UNSPLIT])
            sha256.update(describe_dataset(dataset).encode())
    except DepthfuseError, OSError:  # the dataset's validation reports these
        return None
    return sha256.hexdigest()

"""The API function `write_submission`."""

from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.input_paths import find_input_paths
from depthfuse.config.model_store import SavedModel
from depthfuse.datasets.builtin import cityscapes
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset, parse_split_names, resolve_splits
from depthfuse.errors import DepthfuseError
from depthfuse.inference.predictor import find_saved_model, open_model
from depthfuse.io.files import PathLike, create_output_directory, write_atomically
from depthfuse.io.png import encode_png
from depthfuse.options.commands import SubmissionOptions
from depthfuse.options.declaration import expand_options
from depthfuse.progress import track_progress


@expand_options(SubmissionOptions)
def write_submission(options: SubmissionOptions) -> dict[str, Any]:
    """Write submission.zip for the Cityscapes benchmark, with a PNG of label ids per frame. Nothing is uploaded.

    Returns:
        A dict with the archive's path as `file`, the `split`, and the number of `frames`.
    """
    saved = find_saved_model(options.model, options)
    label_ids = _get_label_ids(saved, options.model)
    dataset = _open_cityscapes_split(options.data, options.split)
    with create_output_directory(options.out, "submission", find_input_paths(options)) as output_directory:
        model = open_model(options.model, saved, options)
        archive_path = output_directory / "submission.zip"
        with write_atomically(archive_path) as partial_path, ZipFile(partial_path, "w") as archive:
            for sample in track_progress(dataset.samples, len(dataset.samples), "Predicting"):
                result = model.run_inference(dataset.read(sample), options.size, options.depth_source)
                content = encode_png(label_ids[result.outputs["segment"]], max_compression=True)
                archive.writestr(f"{Path(sample.name).stem}.png", content)
    return {"file": str(archive_path), "split": options.split, "frames": len(dataset.samples)}


def _get_label_ids(saved: SavedModel, model_name: PathLike) -> NDArray[np.uint8]:
    """Return the Cityscapes label id of each of the model's mask classes."""
    id_by_name = {name: label_id for label_id, name in cityscapes.CLASSES.items()}
    class_names = [category.name for category in saved.config.architecture.mask_classes]
    if not class_names or not set(class_names) <= id_by_name.keys():
        raise DepthfuseError(
            f"{model_name} does not segment into Cityscapes' classes. Give a model that was trained on its masks."
        )
    return np.array([id_by_name[name] for name in class_names], np.uint8)


def _open_cityscapes_split(data: PathLike, split: str) -> Dataset:
    """Return the frames of `split`, without their annotations."""
    split_names = parse_split_names(split)
    diagnostics = Diagnostics(split_names)
    dataset = open_dataset(data, DatasetReadOptions(splits=split_names), diagnostics)
    diagnostics.raise_on_errors()
    if dataset.layout != cityscapes.LAYOUT:
        raise DepthfuseError(f"{data} is not Cityscapes. Give the directory that contains leftImg8bit and disparity.")
    return dataset.select_splits(resolve_splits(dataset, split)).select_tasks(())

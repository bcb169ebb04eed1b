"""The parsers under test. benchmarks/fuzz.py and tests/test_fuzzing.py share this table."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from random import Random

import fuzz_ros as ros
import fuzz_samples as samples
from fuzz_mutations import mutate_content, sweep_numbers

from depthfuse.config.input_grid import parse_size
from depthfuse.config.model_store import BUNDLED_DIRECTORY, CONFIG_FILE, WEIGHTS_FILE, find_model
from depthfuse.config.recipe_loader import load_recipe, resolve_recipe_definitions
from depthfuse.datasets.annotations.rle import decode_rle
from depthfuse.datasets.class_lists import read_class_list
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.errors import DepthfuseError
from depthfuse.io.auxiliary import read_auxiliary_input
from depthfuse.io.calibration import read_calibration
from depthfuse.io.depth import read_depth
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.extrinsics import read_pose
from depthfuse.io.file_pairing import pair_files, sort_by_timestamp
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.io.masks import read_instance_ids, read_mask
from depthfuse.io.poses import read_camera_pose, read_trajectory
from depthfuse.io.precomputed import read_precomputed_depth, read_proposals

_FRAME = read_frame(samples.RGB)
_RECIPE_DEFINITIONS = resolve_recipe_definitions()
_IMAGE_FILES = dict.fromkeys(["images/a.png", "images/b.png"], samples.IMAGES["a.png"])
_RGBD_FILES = {
    "images/a.png": samples.IMAGES["a.png"],
    "depth/a.png": samples.DEPTH_FILES["a.png"],
    "masks/a.png": samples.MASKS["a.png"],
}


@dataclass(frozen=True)
class Target:
    """A parser, and valid inputs for it."""

    parse: Callable[[Path, Path], object]  # takes the directory of the files, and the path of the input
    samples: samples.Samples
    other_files: samples.Samples = field(default_factory=dict)  # written beside the input, and never mutated

    def generate_input(self, random: Random) -> tuple[str, bytes]:
        """Return the file name and the mutated content of a random sample."""
        file_name = random.choice(list(self.samples))
        return file_name, mutate_content(self.samples[file_name], Path(file_name).suffix, random)

    def generate_inputs(self, count: int, seed: str) -> Iterator[tuple[str, bytes]]:
        """Yield `count` random inputs, and up to `count` inputs in which only one number is replaced.

        A random mutation rarely combines one particular field with one particular value, and leaves the rest valid.
        """
        for index in range(count):
            yield self.generate_input(Random(f"{seed} {index}"))
        edits = [(name, *edit) for name, content in self.samples.items() for edit in sweep_numbers(content, name)]
        for name, start, end, number in Random(seed).sample(edits, min(count, len(edits))):
            yield name, self.samples[name][:start] + number + self.samples[name][end:]

    def run_parser(self, file_name: str, content: bytes) -> bool:
        """Return True for a result and False for a DepthfuseError. Any other exception is a fault, and propagates."""
        with tempfile.TemporaryDirectory() as directory:
            for name, file_content in (self.other_files | {file_name: content}).items():
                path = Path(directory, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(file_content)
            try:
                self.parse(Path(directory), Path(directory, file_name))
            except DepthfuseError:
                return False
        return True


def _create_file_target(read_file: Callable[[Path], object], valid_files: samples.Samples) -> Target:
    return Target(lambda _, path: read_file(path), valid_files)


def _create_text_target(parse_text: Callable[[str], object], valid_texts: samples.Samples) -> Target:
    """Return a target for an argument or a file name, which the operating system decodes with surrogate escapes."""
    return Target(lambda _, path: parse_text(path.read_bytes().decode(errors="surrogateescape")), valid_texts)


def _read_dataset(directory: Path, _: Path) -> None:
    """Detect the dataset's formats, and read each of its frames for all tasks."""
    diagnostics = Diagnostics()
    dataset = open_dataset(directory, DatasetReadOptions(), diagnostics)
    if diagnostics.has_errors:
        diagnostics.raise_on_errors()
    dataset = dataset.select_tasks(dataset.annotated_tasks)
    for sample in dataset.samples:
        dataset.read(sample)


def _decode_rle_file(path: Path) -> None:
    """Decode compressed RLE. `decode_rle` documents ValueError, which its callers convert."""
    try:
        decode_rle(path.read_bytes(), samples.HEIGHT, samples.WIDTH)
    except ValueError as error:
        raise DepthfuseError(str(error)) from None


def _read_depth_file(path: Path) -> None:
    read_depth(path, unit="mm" if path.suffix in (".png", ".pgm") else "m")


def _apply_calibration(path: Path) -> None:
    read_frame(samples.RGB, samples.DEPTH_MM, FrameReadOptions(camera=path, depth_format=DepthFormat("mm")))


def _pair_timestamps(text: str) -> None:
    stems = text.split("\n")
    sort_by_timestamp([f"{stem}.png" for stem in stems])
    pair_files(stems[::2], stems[1::2], by_time=True)


def _load_recipe_overrides(path: Path) -> None:
    """Load the recipe that the file is named after, with the file's JSON object as the values of --set."""
    try:
        overrides = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise DepthfuseError(f"The overrides are not a JSON object ({error}).") from None
    load_recipe(path.stem, overrides, _RECIPE_DEFINITIONS)


def _read_model_config(directory: Path, path: Path) -> None:
    path.rename(directory / CONFIG_FILE)
    find_model(directory)


def _read_config_samples() -> samples.Samples:
    """Return a config.json of each model family."""
    fixture_directory = Path(__file__).parents[1] / "tests/compatibility/fixtures/0.7.0/models"
    names = ["vit-rgbd", "cao-faster-rcnn", "cao-dcnf", "schneider-ssd"]
    directories = [BUNDLED_DIRECTORY / "indoor", *(fixture_directory / name for name in names)]
    return {f"{directory.name}.json": (directory / CONFIG_FILE).read_bytes() for directory in directories}


@cache
def _get_grid_spec() -> object:
    return find_model("indoor").config.architecture.grid_spec


TARGETS = {
    "coco": Target(_read_dataset, samples.COCO, _IMAGE_FILES),
    "cvat": Target(_read_dataset, samples.CVAT, _IMAGE_FILES),
    "labelme": Target(_read_dataset, samples.LABELME, _IMAGE_FILES),
    "voc": Target(_read_dataset, samples.VOC, _IMAGE_FILES),
    "yolo": Target(_read_dataset, samples.YOLO, _IMAGE_FILES),
    "rle": _create_file_target(_decode_rle_file, samples.RLE),
    "class_list": _create_file_target(read_class_list, samples.CLASS_LISTS),
    "split_list": Target(_read_dataset, samples.SPLIT_LISTS, _IMAGE_FILES),
    "dataset_yaml": Target(_read_dataset, samples.DATASET_CONFIGS, _RGBD_FILES),
    "calibration": _create_file_target(_apply_calibration, samples.CALIBRATIONS),
    "field_of_view": _create_text_target(read_calibration, samples.FIELDS_OF_VIEW),
    "pose": _create_file_target(read_pose, samples.POSES),
    "camera_pose": _create_file_target(read_camera_pose, samples.POSES | samples.LOST_POSES),
    "trajectory": _create_file_target(lambda path: read_trajectory(path).interpolate_pose(10.05), samples.TRAJECTORIES),
    "depth": _create_file_target(_read_depth_file, samples.DEPTH_FILES),
    "relative_depth": _create_file_target(
        lambda path: read_precomputed_depth(path, "inverse", _FRAME), samples.DEPTH_FILES
    ),
    "image": _create_file_target(lambda path: read_frame(path, samples.DEPTH_MM), samples.IMAGES),
    "mask": _create_file_target(read_mask, samples.MASKS),
    "instance_ids": _create_file_target(lambda path: read_instance_ids(str(path)), samples.MASKS),
    "flow": _create_file_target(lambda path: read_auxiliary_input(path, "flow", path.name), samples.FLOW_FILES),
    "proposals": _create_file_target(lambda path: read_proposals(path, _FRAME), samples.PROPOSALS),
    "timestamps": _create_text_target(_pair_timestamps, samples.TIMESTAMPS),
    "bag": _create_file_target(ros.read_recording, ros.BAGS),
    "db3": _create_file_target(ros.read_recording, ros.DATABASES),
    "mcap": _create_file_target(ros.read_recording, ros.MCAP_FILES),
    "ros_message": _create_file_target(ros.read_message, ros.MESSAGES),
    "model_config": Target(_read_model_config, _read_config_samples(), {WEIGHTS_FILE: b""}),
    "recipe": _create_file_target(
        _load_recipe_overrides,
        {f"{name}.json": json.dumps(definition.settings).encode() for name, definition in _RECIPE_DEFINITIONS.items()},
    ),
    "depth_unit": _create_text_target(DepthFormat, samples.DEPTH_UNITS),
    "size": _create_text_target(lambda text: parse_size(text, _get_grid_spec()), samples.SIZES),
}

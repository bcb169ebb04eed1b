"""The options that several commands share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from depthfuse.errors import DepthfuseError
from depthfuse.options.choices import DEFAULT_CONF, BackendName, ConfidenceThreshold, DepthSource, InputSize
from depthfuse.options.lazy_types import CameraLike, ModelLike, PathLike, PoseLike
from depthfuse.options.option import Option

DEPTH_UNIT_HELP = (
    "The unit of stored depth values, such as mm, m, 0.25mm or 1/5000m; or sunrgbd, cityscapes, disparity or 1/16px."
)
DEPTH_UNIT_PYTHON_HELP = "A number is the length of one step in meters."
DEPTH_UNIT_PATTERN = r"[\d./]*(m|cm|mm|um|px)|sunrgbd|cityscapes|disparity"
LOADED_MODEL_HELP = "Or a loaded `Model`."
DATA = Option("The dataset's directory or YAML file.", "DATA", Path, is_positional=True)
RESUME = Option("Continue the run in the output directory, or else the latest unfinished one.", cli_type=bool)
SPLIT = Option("The split to evaluate on.", "SPLIT")
MIN_DEPTH = Option("Depth below this many meters is invalid.", "METERS", float)
MAX_DEPTH = Option("Depth above this many meters is invalid.", "METERS", float)
VOID = Option("The mask value of unlabeled pixels. By default, 255, or in evaluation the model's value.", "N", int)

_MAX_THREADS = 4096
_DEPTH_UNIT = Option(
    f"{DEPTH_UNIT_HELP} By default, the unit that the files or the model's training record state, and otherwise mm "
    "(m for floats) where a depth estimate confirms it.",
    "UNIT",
    python_help=DEPTH_UNIT_PYTHON_HELP,
    value_pattern=DEPTH_UNIT_PATTERN,
)


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """Where a command writes."""

    out: Annotated[
        PathLike | None,
        Option("A new or empty output directory. By default, a new one in runs/.", "DIRECTORY", Path),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ThreadOptions:
    """How many CPUs a command uses."""

    threads: Annotated[
        int | None, Option("The number of CPU threads. By default, one per available core.", "N", int)
    ] = None

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads > _MAX_THREADS:
            raise DepthfuseError(f"--threads {self.threads} is out of range. Give at most {_MAX_THREADS}.")


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(ThreadOptions):
    """The hardware on which a model runs."""

    device: Annotated[
        str,
        Option(
            "auto, cpu, cuda or cuda:N. auto trains on a GPU if there is one, and predicts on the CPU.",
            "DEVICE",
            value_pattern=r"auto|cpu|cuda(:\w+)?",
        ),
    ] = "auto"


@dataclass(frozen=True, kw_only=True)
class BackendOptions(RuntimeOptions):
    """The runtime and the hardware with which a model predicts."""

    backend: Annotated[
        BackendName | None,
        Option(
            "onnxruntime, openvino, tensorrt or pytorch. By default, onnxruntime on a CPU, and pytorch on a GPU.",
            "NAME",
            BackendName,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SizeOptions:
    """The resolution at which the network runs."""

    size: Annotated[
        InputSize | None,
        Option(
            "The network's input size in pixels, as WxH.",
            "WxH",
            python_help="Or a (width, height) tuple.",
            value_pattern=r"\d+x\d+",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class DepthFileOptions:
    """How stored depth values are converted to meters."""

    depth_unit: Annotated[str | float | None, _DEPTH_UNIT] = None
    min_depth: Annotated[float | None, MIN_DEPTH] = None
    max_depth: Annotated[float | None, MAX_DEPTH] = None
    camera: Annotated[
        CameraLike | None,
        Option(
            "A calibration file, or the horizontal field of view in degrees.",
            "FILE",
            python_help="Or a `Camera`, a 3x3 intrinsic matrix, or a dict with the keys of a calibration file.",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(DepthFileOptions):
    """Which topics of a recording are read. The inherited options override what it states about them."""

    color_topic: Annotated[str | None, Option("A recording's color topic, if it has several.", "TOPIC")] = None
    depth_topic: Annotated[str | None, Option("A recording's depth topic, if it has several.", "TOPIC")] = None


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(DepthFileOptions):
    """How a dataset's files are read."""

    task: Annotated[
        str | Iterable[str] | None,
        Option(
            "Some of segment, detect, instance and depth, comma-separated. By default, all that are annotated.",
            "TASKS",
            value_pattern=r"((segment|detect|instance|depth),?)+",
        ),
    ] = None
    void: Annotated[int | None, VOID] = None


@dataclass(frozen=True, kw_only=True)
class TrainSplitOptions:
    """Which frames are training frames."""

    train_split: Annotated[str, Option("The splits to train on, joined by +.", "SPLITS")] = "train"


@dataclass(frozen=True, kw_only=True)
class DepthSourceOptions:
    """Which depth the network takes."""

    depth_source: Annotated[
        DepthSource,
        Option("The depth to use: auto, measured, estimated or none.", "SOURCE", DepthSource),
    ] = "auto"


@dataclass(frozen=True, kw_only=True)
class EstimatorOptions:
    """The source of external depth estimates."""

    estimator: Annotated[
        ModelLike | None,
        Option(
            "The source of estimated depth: a model, or precomputed maps as DIRECTORY:depth or DIRECTORY:inverse.",
            "MODEL",
            python_help=LOADED_MODEL_HELP,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ProposalOptions:
    """The source of precomputed region proposals."""

    proposals: Annotated[
        PathLike | None,
        Option("For an R-CNN, a directory with one file of region proposals per image.", "DIRECTORY", Path),
    ] = None


@dataclass(frozen=True, kw_only=True)
class ObjectOptions:
    """Which detections are reported, and in which coordinate frame."""

    conf: Annotated[
        ConfidenceThreshold,
        Option("The minimum score of a reported object, or auto for the threshold that validation suggested.", "X"),
    ] = DEFAULT_CONF
    classes: Annotated[
        str | Iterable[str] | None,
        Option(
            "The names of the classes to report, comma-separated. By default, all. A class that only the semantic "
            "mask has gives its regions as objects.",
            "NAMES",
        ),
    ] = None
    nms_iou: Annotated[
        float | None,
        Option("The IoU above which two detections of one class are duplicates. By default, the model's.", "X", float),
    ] = None
    class_agnostic: Annotated[
        bool, Option("Suppress duplicates by that IoU regardless of their classes.", cli_type=bool)
    ] = False
    to_robot: Annotated[
        PoseLike | None,
        Option(
            "A file with the transform from the camera frame to the robot frame.",
            "FILE",
            Path,
            python_help="Or a 4x4 matrix.",
        ),
    ] = None

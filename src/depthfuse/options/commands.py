"""The arguments of each API function, which are also those of its command. See also `training_commands`."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from depthfuse.options.choices import (
    DEFAULT_CONF,
    DEFAULT_MODEL,
    DEFAULT_RECIPE,
    ConfidenceThreshold,
    DepthRegion,
    GraphPrecision,
    InputSize,
    Lighting,
    Precision,
)
from depthfuse.options.groups import (
    DATA,
    DEPTH_UNIT_HELP,
    DEPTH_UNIT_PATTERN,
    DEPTH_UNIT_PYTHON_HELP,
    LOADED_MODEL_HELP,
    MAX_DEPTH,
    MIN_DEPTH,
    RESUME,
    SPLIT,
    VOID,
    BackendOptions,
    DatasetOptions,
    DepthFileOptions,
    DepthSourceOptions,
    EstimatorOptions,
    ObjectOptions,
    OutputOptions,
    ProposalOptions,
    RecordingOptions,
    SizeOptions,
    ThreadOptions,
    TrainSplitOptions,
)
from depthfuse.options.lazy_types import (
    Array,
    CameraInfoMessage,
    CameraLike,
    ImageMessage,
    Model,
    ModelLike,
    PathLike,
)
from depthfuse.options.option import Option

_MODEL_HELP = (
    "A bundled model's name, a run or model directory, an exported ONNX file, or hf:OWNER/NAME for the Hugging Face "
    "hub."
)
_MODEL = Option(_MODEL_HELP, "MODEL", python_help=LOADED_MODEL_HELP, is_positional=True)
_PRECISION = Option("int8 or fp32. By default, the precision that is saved with the model.", cli_type=None)

_OptionalInputs = Iterable[Array | PathLike | None] | None


@dataclass(frozen=True)
class LoadOptions(BackendOptions, EstimatorOptions):
    """The arguments of `load`."""

    name: Annotated[ModelLike, _MODEL] = DEFAULT_MODEL
    _: KW_ONLY
    precision: Annotated[Precision | None, _PRECISION] = None


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(DepthSourceOptions, SizeOptions, ObjectOptions, DepthFileOptions):
    """The options that `Model.predict` and `Model.predict_batch` share."""


@dataclass(frozen=True)
class PredictOptions(InferenceOptions):
    """The arguments of `Model.predict`."""

    rgb: Annotated[
        Array | PathLike, Option("An (H, W, 3) uint8 array or tensor in RGB order, a Pillow image, or an image file.")
    ]
    depth: Annotated[Array | PathLike | None, Option("The depth map, as an array or a file.")] = None
    _: KW_ONLY
    extra: Annotated[
        Array | PathLike | None, Option("The infrared image or optical flow, for a model that was trained on one.")
    ] = None
    estimate: Annotated[
        Array | PathLike | None, Option("A precomputed depth map, for a model that was trained on such maps.")
    ] = None
    proposals: Annotated[
        Array | PathLike | None, Option("For an R-CNN, (N, 4) xyxy region proposals in pixels, or a file of them.")
    ] = None


@dataclass(frozen=True)
class PredictBatchOptions(InferenceOptions):
    """The arguments of `Model.predict_batch`."""

    images: Annotated[Iterable[Array | PathLike], Option("The images, each as for `predict`. Their sizes may differ.")]
    depths: Annotated[_OptionalInputs, Option("One depth map, or None, for each image.")] = None
    _: KW_ONLY
    extras: Annotated[_OptionalInputs, Option("One value of `extra` of `predict` for each image.")] = None
    estimates: Annotated[_OptionalInputs, Option("One value of `estimate` of `predict` for each image.")] = None
    proposals: Annotated[_OptionalInputs, Option("One value of `proposals` of `predict` for each image.")] = None


@dataclass(frozen=True)
class PredictFilesOptions(
    BackendOptions,
    OutputOptions,
    ProposalOptions,
    EstimatorOptions,
    DepthSourceOptions,
    SizeOptions,
    ObjectOptions,
    RecordingOptions,
):
    """The arguments of `predict_files` and `depthfuse predict`."""

    source: Annotated[
        PathLike | int,
        Option(
            "An image, a directory of images, a video, a recording (.bag, .db3, .mcap), or webcam:N.",
            "INPUT",
            Path,
            python_help="An integer is a webcam's index.",
            is_positional=True,
        ),
    ]
    depth: Annotated[
        PathLike | None, Option("The input's depth: a file, a directory or a 16-bit video.", "PATH", Path)
    ] = None
    _: KW_ONLY
    extra: Annotated[
        PathLike | None, Option("The input's infrared or optical flow, for a model that takes it.", "PATH", Path)
    ] = None
    model: Annotated[PathLike | Model, Option(_MODEL_HELP, "MODEL", python_help=LOADED_MODEL_HELP)] = DEFAULT_MODEL
    save: Annotated[
        str | Iterable[str] | None,
        Option(
            "Additional outputs: some of ply, csv, coco, rerun, video, jsonl, overlay, mask, depth and json.", "KINDS"
        ),
    ] = None
    only: Annotated[str | Iterable[str] | None, Option("The outputs to write instead of the defaults.", "KINDS")] = None
    annotations: Annotated[
        PathLike | None, Option("A COCO file whose image and category ids the COCO results use.", "FILE", Path)
    ] = None
    frames: Annotated[int | None, Option("The maximum number of frames to process.", "N", int)] = None
    track: Annotated[bool, Option("Follow the objects across frames, and give each an id.", cli_type=bool)] = False
    poses: Annotated[
        PathLike | None,
        Option("For tracking, the camera's poses: a directory of 4x4 matrices, or a TUM trajectory.", "PATH", Path),
    ] = None
    world_frame: Annotated[
        str | None, Option("For tracking, the frame in which a recording's tf gives the camera's poses.", "FRAME")
    ] = None
    fps: Annotated[
        float | None,
        Option("For tracking, the frames per second of a directory whose names have no times.", "RATE", float),
    ] = None
    on_result: Annotated[
        Callable[[dict[str, Any]], object] | None,
        Option("A callback for each frame's result. The results are then not accumulated.", cli_type=None),
    ] = None


@dataclass(frozen=True)
class ExtractOptions(BackendOptions, OutputOptions, DepthSourceOptions, RecordingOptions, DepthFileOptions):
    """The arguments of `extract`."""

    source: Annotated[
        PathLike, Option("A recording, a video, or a directory of images.", "RECORDING", Path, is_positional=True)
    ]
    _: KW_ONLY
    frames: Annotated[
        int | None, Option("The number of sharp and varied frames to select. By default, all frames.", "N", int)
    ] = None
    model: Annotated[
        PathLike | Model | None,
        Option("A model whose least certain frames the selection prefers.", "MODEL", python_help=LOADED_MODEL_HELP),
    ] = None
    depth: Annotated[
        PathLike | None, Option("The depth of a video or of images: a 16-bit video, or a directory.", "PATH", Path)
    ] = None


@dataclass(frozen=True)
class ReadDepthOptions:
    """The arguments of `read_depth`."""

    path: Annotated[PathLike, Option("A PNG, TIFF, PGM, PFM, NPY or EXR file.")]
    unit: Annotated[
        str | float | None,
        Option(
            f"{DEPTH_UNIT_HELP} By default, the unit that the files state, and otherwise mm (m for floats).",
            python_help=DEPTH_UNIT_PYTHON_HELP,
            flag="--depth-unit",
            value_pattern=DEPTH_UNIT_PATTERN,
        ),
    ] = None
    _: KW_ONLY
    camera: Annotated[
        CameraLike | None, Option("For disparity, a calibration with the focal length and the baseline.")
    ] = None
    min_depth: Annotated[float | None, MIN_DEPTH] = None
    max_depth: Annotated[float | None, MAX_DEPTH] = None


@dataclass(frozen=True)
class RosMessageOptions:
    """The arguments of `decode_ros_messages`."""

    color: Annotated[ImageMessage, Option("The color or grayscale Image or CompressedImage.")]
    depth: Annotated[ImageMessage | None, Option("The depth image, which must be registered to `color`.")] = None
    camera_info: Annotated[CameraInfoMessage | None, Option("The color camera's CameraInfo.")] = None
    _: KW_ONLY
    rectified: Annotated[
        bool | None,
        Option("Whether `color` is rectified, which selects P instead of K and D. By default, `camera_info` decides."),
    ] = None
    require_same_frame: Annotated[
        bool, Option("Whether to reject messages with another `frame_id` than `color`, as unregistered depth has.")
    ] = True


@dataclass(frozen=True)
class CheckOptions(ThreadOptions, OutputOptions, SizeOptions, TrainSplitOptions, DatasetOptions):
    """The arguments of `check`."""

    data: Annotated[PathLike, DATA]
    _: KW_ONLY
    recipe: Annotated[str, Option("The recipe whose input size is reported.", "NAME")] = DEFAULT_RECIPE


@dataclass(frozen=True)
class LabelOptions(BackendOptions, OutputOptions, DepthFileOptions):
    """The arguments of `label`."""

    data: Annotated[PathLike, DATA]
    _: KW_ONLY
    model: Annotated[
        PathLike | Model | None,
        Option(f"The model that labels the unlabeled frames. {_MODEL_HELP}", "MODEL", python_help=LOADED_MODEL_HELP),
    ] = None
    segmenter: Annotated[
        PathLike | None,
        Option(
            "The SAM 2 model that turns boxes into masks: a name on the Hugging Face hub, a directory, or none. "
            "By default, facebook/sam2.1-hiera-tiny.",
            "NAME",
        ),
    ] = None
    conf: Annotated[
        ConfidenceThreshold,
        Option("The minimum score of a proposed object, or auto for the threshold that validation suggested.", "X"),
    ] = DEFAULT_CONF
    classes: Annotated[
        str | Iterable[str] | None,
        Option("The model's classes to propose, comma-separated. By default, those of the dataset, or all.", "NAMES"),
    ] = None
    task: Annotated[
        str | Iterable[str] | None,
        Option(
            "The labels to add: some of segment, detect and instance, comma-separated. By default, the dataset's "
            "kinds of labels and instance masks.",
            "TASKS",
            value_pattern=r"((segment|detect|instance),?)+",
        ),
    ] = None
    void: Annotated[int | None, VOID] = None
    resume: Annotated[bool, RESUME] = False
    given_names: frozenset[str] = field(default=frozenset(), compare=False)  # the options passed, except as None


@dataclass(frozen=True)
class EvaluateOptions(
    BackendOptions, OutputOptions, ProposalOptions, EstimatorOptions, DepthSourceOptions, SizeOptions, DatasetOptions
):
    """The arguments of `evaluate` and `depthfuse eval`."""

    model: Annotated[PathLike | Model, _MODEL]
    data: Annotated[PathLike, DATA]
    _: KW_ONLY
    split: Annotated[str, SPLIT] = "val"
    lighting: Annotated[
        Lighting,
        Option("The lighting of the scored images: original, low (simulated) or black.", "NAME", Lighting),
    ] = "original"
    depth_region: Annotated[
        DepthRegion,
        Option("The pixels on which depth is evaluated: all, or nyu for NYUv2's standard crop.", "REGION", DepthRegion),
    ] = "all"
    conf: Annotated[
        ConfidenceThreshold,
        Option("The minimum score of the objects whose meters and confusion are evaluated, or auto.", "X"),
    ] = DEFAULT_CONF
    precision: Annotated[Precision | None, _PRECISION] = None
    page: Annotated[
        bool, Option("Whether to write the report to a new directory in runs/ if `out` is not given.", cli_type=None)
    ] = False


@dataclass(frozen=True)
class ExportOptions(SizeOptions):
    """The arguments of `export`."""

    model: Annotated[ModelLike, _MODEL]
    _: KW_ONLY
    out: Annotated[
        PathLike | None,
        Option("A new .onnx file, or a new or empty directory. By default, a new directory in runs/.", "PATH", Path),
    ] = None
    precision: Annotated[GraphPrecision, Option("fp32, fp16 for a GPU, or int8 for a CPU.", "PRECISION")] = "fp32"
    static: Annotated[bool, Option("Fix all shapes, as TensorRT and NPUs require.", cli_type=bool)] = False
    image_size: Annotated[
        InputSize | None,
        Option(
            "With --static, the size of the camera's images, as WxH. By default, 640x480.",
            "WxH",
            python_help="Or a (width, height) tuple.",
            value_pattern=r"\d+x\d+",
        ),
    ] = None
    openvino: Annotated[bool, Option("Also verify the file in OpenVINO.", cli_type=bool)] = False


@dataclass(frozen=True)
class SubmissionOptions(BackendOptions, OutputOptions, EstimatorOptions, DepthSourceOptions, SizeOptions):
    """The arguments of `write_submission` and `depthfuse submission`."""

    model: Annotated[PathLike | Model, _MODEL]
    data: Annotated[PathLike, DATA]
    _: KW_ONLY
    split: Annotated[str, Option("The split to predict.", "SPLIT")] = "test"


@dataclass(frozen=True, kw_only=True)
class DemoOptions(BackendOptions, OutputOptions):
    """The options of `depthfuse demo`."""

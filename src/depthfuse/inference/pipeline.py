"""`predict_files`: validates the options, opens the input, the model and the writers, and processes all frames."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, cast, get_args

import cv2

from depthfuse.config.architecture import Architecture
from depthfuse.config.input_grid import parse_size
from depthfuse.config.input_paths import find_input_paths
from depthfuse.errors import DepthfuseError, require_choice, require_positive
from depthfuse.inference.backends import allocate_threads
from depthfuse.inference.depth_estimators import MISSING_MAPS_MESSAGE
from depthfuse.inference.depth_selection import MEASURED_DEPTH_SOURCES
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.predictor import Model, ModelOptions, find_saved_model
from depthfuse.inference.sequence_runner import SequenceRunner
from depthfuse.inference.sources.base import FrameSource
from depthfuse.inference.sources.opening import open_source
from depthfuse.inference.sources.timelines import Timeline, create_image_timeline, create_stream_timeline
from depthfuse.inference.sources.video import is_stream
from depthfuse.inference.tracking.source_tracker import SourceTracker
from depthfuse.inference.writers.coco_writer import CocoIds
from depthfuse.inference.writers.frame_writer import DEFAULT_IMAGE_OUTPUTS, FrameWriter
from depthfuse.inference.writers.point_cloud import MISSING_CAMERA_MESSAGE
from depthfuse.inference.writers.rerun_import import import_rerun
from depthfuse.inference.writers.sequence_writer import SequenceWriter
from depthfuse.io.calibration import read_calibration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.extrinsics import reject_pose_options
from depthfuse.io.files import create_output_directory
from depthfuse.io.frames import FrameReadOptions
from depthfuse.io.recordings.paths import is_recording
from depthfuse.options.choices import OutputKind, parse_list
from depthfuse.options.commands import PredictFilesOptions
from depthfuse.options.declaration import expand_options
from depthfuse.visualization.overlay import OverlayStyle

_DEFAULT_STREAM_OUTPUTS: tuple[OutputKind, ...] = ("video", "jsonl")
_REGION_OBJECTS_FIX = "Name mask classes with --classes to get their regions as objects"


@expand_options(PredictFilesOptions)
def predict_files(options: PredictFilesOptions) -> dict[str, Any]:
    """Predict on an image, a directory of images, a video, a webcam or a recording, and write the results.

    Among several frames, an invalid one is skipped and reported in `errors`. A single invalid image raises
    DepthfuseError.

    Returns:
        A report with the output directory as `out`, each frame's result in `results`, the skipped frames in
        `errors`, the counts `frames`, `sensor_dropouts` and `color_dropouts`, and the names of the per-run `files`.
    """
    # The options are validated first, so that an invalid one fails once and not for each frame.
    require_positive("--threads", options.threads)
    require_positive("--frames", options.frames)
    source_path = Path(f"webcam:{options.source}" if isinstance(options.source, int) else options.source)
    saved = find_saved_model(options.model, options)
    architecture = saved.config.architecture
    depth_format = DepthFormat.from_options(options)
    postprocessor = Postprocessor.from_options(saved.config, options)
    calibration = None if options.camera is None else read_calibration(options.camera)
    is_recorded = is_recording(source_path)
    is_streamed = is_recorded or is_stream(source_path)
    _validate_inputs(options, source_path, architecture, is_streamed=is_streamed)
    _validate_tracking(options, source_path, postprocessor, is_recorded=is_recorded)
    outputs = _resolve_outputs(options, postprocessor, is_streamed=is_streamed)

    with ExitStack() as stack:
        source_context = _open_source(options, source_path, architecture, outputs, is_recorded=is_recorded)
        source, image_paths, timeline = stack.enter_context(source_context)
        coco_ids = None
        if options.annotations is not None:
            coco_ids = CocoIds.from_file(options.annotations, image_paths, postprocessor.selected_box_classes)
        output_directory = stack.enter_context(
            create_output_directory(options.out, "predict", find_input_paths(options))
        )

        if isinstance(options.model, Model):
            model = options.model
            worker_count = 1  # the backend of a loaded model occupies all of its threads
        else:
            worker_count, threads = allocate_threads(
                saved, options.device, options.threads, source.frame_count, options.backend
            )
            model = Model(saved, ModelOptions.from_options(options, threads=threads))
        model.validate_depth_source(options.depth_source)
        if options.extra is not None:
            model.require_auxiliary_modality()

        has_depth_panel = source.has_depth or "depth" in saved.config.tasks
        video_style = OverlayStyle(has_depth_panel, options.min_depth, options.max_depth)
        sequence_writer = SequenceWriter(
            output_directory, outputs, source.frame_rate, postprocessor.object_classes, coco_ids
        )
        stack.enter_context(closing(sequence_writer))
        stack.enter_context(_disable_opencv_threads())
        runner = SequenceRunner(
            options=options,
            source_path=source_path,
            source=source,
            read_options=FrameReadOptions(calibration, depth_format, architecture.modality),
            model=model,
            postprocessor=postprocessor,
            frame_writer=FrameWriter(output_directory, outputs, video_style),
            sequence_writer=sequence_writer,
            tracker=None if timeline is None else SourceTracker(timeline),
        )
        results: list[dict[str, Any]] = []
        runner.process_frames(worker_count, options.on_result or results.append)
    return {
        "out": str(output_directory),
        "results": results,
        "errors": runner.errors,
        "frames": runner.completed_count,
        "sensor_dropouts": runner.dropout_counts["sensor_dropout"],
        "color_dropouts": runner.dropout_counts["color_dropout"],
        "files": sequence_writer.files,
    }


def _validate_inputs(
    options: PredictFilesOptions, source_path: Path, architecture: Architecture, *, is_streamed: bool
) -> None:
    """Raise DepthfuseError if the size or the input paths do not suit the kind of source or the model."""
    if options.size is not None:
        parse_size(options.size, architecture.grid_spec)
    if is_streamed:
        requires_files = architecture.uses_precomputed_depth or architecture.modality != "depth"
        if requires_files or options.proposals or options.extra is not None:
            raise DepthfuseError(
                "Precomputed depth maps, proposals, infrared and optical flow are matched by an image's file name. "
                "Give a directory of frames."
            )
    elif options.depth is not None and Path(options.depth).is_file() and is_stream(Path(options.depth)):
        raise DepthfuseError(
            f"{options.depth} is a video, but {source_path} is not. Give --depth a depth file, or a directory of them."
        )
    if architecture.uses_precomputed_depth and options.estimator is None and not isinstance(options.model, Model):
        raise DepthfuseError(MISSING_MAPS_MESSAGE)


def _validate_tracking(
    options: PredictFilesOptions, source_path: Path, postprocessor: Postprocessor, *, is_recorded: bool
) -> None:
    """Raise DepthfuseError if --track, --poses, --world-frame or --fps lacks what it requires."""
    require_positive("--fps", options.fps)
    if not _is_tracked(options):
        if options.fps is not None:
            raise DepthfuseError("--fps gives the frames' times for tracking. Add --track, or omit --fps.")
        return
    if not postprocessor.object_classes:
        raise DepthfuseError(f"This model reports no objects to track. {_REGION_OBJECTS_FIX}, or omit --track.")
    if options.world_frame is not None and options.poses is not None:
        raise DepthfuseError("--world-frame and --poses both give the camera's poses. Omit one of them.")
    if options.world_frame is not None and not is_recorded:
        raise DepthfuseError(
            f"--world-frame names a frame of a recording's tf, but {source_path} is no recording. Give --poses instead."
        )


def _is_tracked(options: PredictFilesOptions) -> bool:
    return options.track or options.poses is not None or options.world_frame is not None


def _reject_camera_options(options: PredictFilesOptions, outputs: frozenset[OutputKind]) -> None:
    """Raise DepthfuseError for an option that requires intrinsics, given that the input has none."""
    reject_pose_options(
        {"--to-robot": options.to_robot, "--poses": options.poses, "--world-frame": options.world_frame}
    )
    if "ply" in outputs:
        raise DepthfuseError(MISSING_CAMERA_MESSAGE)


def _resolve_outputs(
    options: PredictFilesOptions, postprocessor: Postprocessor, *, is_streamed: bool
) -> frozenset[OutputKind]:
    """Return the outputs that --only, --save and --annotations select. Raise DepthfuseError for an impossible one."""
    if options.only is not None:
        names = parse_list(options.only)
    else:
        names = list(_DEFAULT_STREAM_OUTPUTS if is_streamed else DEFAULT_IMAGE_OUTPUTS)
    names += parse_list(options.save)
    if options.annotations is not None:
        names.append("coco")

    for name in names:
        require_choice("--save" if options.only is None else "--save or --only", name, get_args(OutputKind))
    if ("csv" in names or "coco" in names) and not postprocessor.object_classes:
        raise DepthfuseError(
            f"This model reports no objects, which the outputs csv and coco list. {_REGION_OBJECTS_FIX}, "
            "or omit these outputs."
        )
    if options.annotations is not None and is_streamed:
        raise DepthfuseError(
            "--annotations refers to image files, which a video, a webcam or a recording does not have. Omit it."
        )
    if "rerun" in names:
        import_rerun()
    return cast(frozenset[OutputKind], frozenset(names))


@contextmanager
def _open_source(
    options: PredictFilesOptions,
    source_path: Path,
    architecture: Architecture,
    outputs: frozenset[OutputKind],
    *,
    is_recorded: bool,
) -> Iterator[tuple[FrameSource, list[Path], Timeline | None]]:
    """Yield the input's frames, limited to --frames, the paths of their images, and their timeline for tracking.

    A stream has no such paths.
    """
    poses_path = None if options.poses is None else Path(options.poses)
    is_tracked = _is_tracked(options)
    depth_path = None if options.depth is None else Path(options.depth)
    # Precomputed maps beside the images would be mistaken for measured depth, but are not in meters.
    may_contain_maps = architecture.uses_precomputed_depth and depth_path is None
    use_depth = options.depth_source in MEASURED_DEPTH_SOURCES and not may_contain_maps
    auxiliary_path = None if options.extra is None else Path(options.extra)

    with open_source(
        source_path,
        options,
        depth_path=depth_path,
        auxiliary_path=auxiliary_path,
        use_depth=use_depth,
        is_recorded=is_recorded,
    ) as source:
        if options.camera is None and not source.has_camera:
            _reject_camera_options(options, outputs)
        image_paths = list(source.image_paths)
        timeline = None
        if is_tracked and image_paths:
            timeline = create_image_timeline(image_paths, poses_path, options.fps)
        elif is_tracked:
            timeline = create_stream_timeline(source, poses_path, options.fps, options.world_frame)
        frame_count = min((count for count in (options.frames, source.frame_count) if count), default=None)
        limited_source = replace(source, frames=islice(source.frames, options.frames), frame_count=frame_count)
        yield limited_source, image_paths[: options.frames], timeline


@contextmanager
def _disable_opencv_threads() -> Iterator[None]:
    """Limit OpenCV to the calling thread within the block, because frames are already processed concurrently."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(previous_count)

"""The `extract` command: writes the frames of a recording, a video or a directory as a dataset."""

from contextlib import closing
from pathlib import Path
from typing import Any, get_args

from depthfuse.config.input_paths import find_input_paths
from depthfuse.errors import DepthfuseError, DepthUnitError, require_choice, require_positive
from depthfuse.inference.depth_unit_check import apply_training_unit
from depthfuse.inference.predictor import find_saved_model, open_model
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.files import create_output_directory
from depthfuse.labeling.extraction.dataset_writer import DatasetWriter
from depthfuse.labeling.extraction.depth_assumptions import DepthAssumptions
from depthfuse.labeling.extraction.selection import select_frames
from depthfuse.labeling.extraction.source import ExtractionSource
from depthfuse.options.choices import DepthSource
from depthfuse.options.commands import ExtractOptions
from depthfuse.options.declaration import expand_options

MAX_SELECTED_FRAMES = 2000


@expand_options(ExtractOptions)
def extract(options: ExtractOptions) -> dict[str, Any]:
    """Write the frames of a recording, a video or a directory as a dataset, with aligned depth and the camera.

    An invalid frame is skipped and reported in `errors`, and so is the end of a truncated recording.

    Returns:
        A report with the dataset's directory as `out`, the counts `frames` and `with_depth`, the `depth_unit`,
        whether the dataset `has_camera`, and the skipped frames in `errors`.
    """
    _validate_options(options)
    saved = None if options.model is None else find_saved_model(options.model, options)
    depth_format = DepthFormat.from_options(options)
    if saved is not None:
        if set(saved.config.tasks) == {"depth"}:
            raise DepthfuseError(f"--model {saved.name} predicts only depth, so it has no uncertainty. Omit it.")
        depth_format = apply_training_unit(depth_format, saved.config)
    source = ExtractionSource(options, depth_format)

    with create_output_directory(options.out, "extract", find_input_paths(options)) as output_directory:
        assumptions = DepthAssumptions(source, options, None if saved is None else saved.config)
        model = None if saved is None else open_model(options.model, saved, options)
        fields_by_index = None
        if options.frames is not None:
            fields_by_index = select_frames(source, options, model, assumptions.unit_validator)
        writer = DatasetWriter(output_directory, source.path, depth_format)
        is_aligned = False
        try:
            _write_frames(source, fields_by_index, assumptions, writer)
            is_aligned = assumptions.is_aligned
        finally:
            if writer.frame_count:  # the frames before an interruption are a valid dataset too
                writer.write_metadata(is_aligned)
        if not writer.frame_count:
            raise DepthfuseError(f"{source.path} has no valid frame, so nothing was written. Correct the errors above.")
    return {
        "out": str(output_directory),
        "frames": writer.frame_count,
        "with_depth": writer.depth_count,
        "depth_unit": writer.depth_unit,
        "has_camera": writer.camera is not None,
        "errors": source.errors,
    }


def _validate_options(options: ExtractOptions) -> None:
    """Raise DepthfuseError for an invalid option, or an output directory inside an input directory."""
    require_positive("--threads", options.threads)
    require_positive("--frames", options.frames)
    if options.frames is not None and options.frames > MAX_SELECTED_FRAMES:
        raise DepthfuseError(
            f"--frames {options.frames} exceeds the limit of {MAX_SELECTED_FRAMES}. Omit it to extract all frames."
        )
    if options.model is not None and options.frames is None:
        raise DepthfuseError("--model affects only which frames are selected. Add --frames, or omit --model.")
    require_choice("--depth-source", options.depth_source, get_args(DepthSource))
    output_path = Path(options.out or "runs")
    for input_path in filter(None, (options.source, options.depth)):
        if output_path.resolve().is_relative_to(Path(input_path).resolve()):
            raise DepthfuseError(
                f"The output directory {output_path} is inside the input {input_path}. Give --out another directory."
            )


def _write_frames(
    source: ExtractionSource,
    fields_by_index: dict[int, dict[str, float]] | None,
    assumptions: DepthAssumptions,
    writer: DatasetWriter,
) -> None:
    """Validate and write the frames in `fields_by_index`, which has the fields of their records, or else all."""
    if fields_by_index is None:
        items = source.read_frames("Writing", lambda _: True)
    else:
        items = source.read_frames("Writing", fields_by_index.__contains__, max(fields_by_index, default=0) + 1)
    with closing(items):
        for item in items:
            try:
                assumptions.validate_frame(item.frame)
            except DepthUnitError as error:
                if source.is_stream and not writer.depth_count:  # all frames of a stream have one unit
                    raise
                source.record_error(item.frame_index, item.frame_input, error)
                continue
            fields = {} if fields_by_index is None else fields_by_index[item.frame_index]
            writer.write_frame(item, source.get_times(item) | fields)

"""Converts the inputs that a source yields to frames, with aligned depth in meters and the camera."""

from dataclasses import replace
from pathlib import Path

from depthfuse.errors import DepthfuseError
from depthfuse.inference.sources.base import FrameInput
from depthfuse.io.calibration import read_calibration
from depthfuse.io.dataset_depth import DatasetDepthLookup
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.structures import Frame


class FrameReader:
    """Reads the frames of the source at `source_path`. Several threads may use it concurrently."""

    def __init__(self, source_path: Path, options: FrameReadOptions) -> None:
        self._source_path = source_path
        self._options = options
        calibration = None if options.camera is None else read_calibration(options.camera)
        self._depth_lookup = DatasetDepthLookup(options.depth_format, calibration)

    def read_frame(self, frame_input: FrameInput) -> Frame:
        """Return the frame of `frame_input`. Raise DepthfuseError if it has an `error_message` or an invalid file."""
        if frame_input.error_message:
            raise DepthfuseError(frame_input.error_message)
        if frame_input.recorded is not None:
            return frame_input.recorded.decode(self._options, frame_input.name)
        options = self._options
        # A 16-bit grayscale file that is given alone may be a depth map. Those in a directory are already classified.
        if frame_input.path != self._source_path:
            options = replace(options, allow_gray16=True)
        if isinstance(frame_input.depth, Path):
            options = replace(options, depth_format=self._depth_lookup.resolve_format(frame_input.depth))
        if frame_input.image is None:
            return read_frame(frame_input.path, frame_input.depth, options, auxiliary_input=frame_input.auxiliary_path)
        return read_frame(frame_input.image, frame_input.depth, options, name=frame_input.name)

"""The records that every source of frames yields."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.extrinsics import Pose
from depthfuse.io.images import DecodedImage

if TYPE_CHECKING:
    from depthfuse.io.recordings.frames import RecordedFrame

type PoseLookup = Callable[[FrameInput, int, float], Pose | None]  # takes a frame with its index and its time

# It ends each error about depth that was found without --depth.
ESTIMATE_FIX = "To ignore this depth, use --depth-source estimated."


@dataclass(frozen=True, slots=True)
class FrameInput:
    """The inputs of one frame: the paths of its files, the pixels of a video, or the messages of a recording."""

    path: Path  # of the image, the video, the webcam or the recording
    depth: Path | NDArray | None = None
    auxiliary_path: Path | None = None
    output_stem: str = ""  # the stem of the frame's output files
    error_message: str | None = None  # set if the frame cannot be processed
    # Only a frame of a stream has the remaining fields: `recorded` for a recording, and otherwise `image`.
    image: DecodedImage | None = None
    recorded: RecordedFrame | None = None
    frame_index: int | None = None
    time_s: float | None = None

    @property
    def name(self) -> str:
        """The subject of messages about this frame."""
        return str(self.path) if self.frame_index is None else f"{self.path}, frame {self.frame_index}"


@dataclass(frozen=True)
class FrameSource:
    """A sequence of frames, which is read once."""

    frames: Iterator[FrameInput]
    frame_rate: float
    frame_count: int | None  # approximate for a video, and None if it is unknown
    has_depth: bool
    is_live: bool = False  # whether it is a webcam
    count_frames: Callable[[], int] | None = None  # returns a video's or a recording's exact number of frames
    image_paths: Sequence[Path] = ()  # empty for a stream
    # Only a recording has the remaining fields.
    has_camera: bool = False  # whether its frames have intrinsics
    start_stamp_s: float | None = None  # the approximate capture time of its first frame, on its own clock
    open_poses: Callable[[str], PoseLookup] | None = None  # takes the name of the world frame


def add_estimate_fix(error: FileError) -> FileError:
    """Return a copy of `error` whose fix ends with `ESTIMATE_FIX`."""
    return type(error)(error.file, error.problem, f"{error.fix} {ESTIMATE_FIX}".lstrip())

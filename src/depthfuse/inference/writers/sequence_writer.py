"""Writes the files that cover all frames of a run: the overlay video, JSON Lines, CSV, COCO results and 3D view."""

import csv
import json
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import IO

from depthfuse.inference.writers.coco_writer import (
    CocoIds,
    CocoImagesWriter,
    CocoResultsWriter,
)
from depthfuse.inference.writers.csv_rows import CSV_HEADER, build_csv_rows
from depthfuse.inference.writers.frame_writer import FrameOutput
from depthfuse.io.dataset_files import COCO_IMAGES_FILE, COCO_RESULTS_FILE
from depthfuse.options.choices import OutputKind
from depthfuse.structures import Category

FrameCallback = Callable[[FrameOutput], object]  # appends one frame to a file

_FILE_NAMES: dict[OutputKind, str] = {
    "video": "overlay.mp4",
    "jsonl": "frames.jsonl",
    "csv": "objects.csv",
    "coco": COCO_RESULTS_FILE,
    "rerun": "scene.rrd",
}


class _WorkerThread:
    """Calls functions in order on one thread. Each runs to its end even if the caller is interrupted.

    It uses SimpleQueue, because an interrupt can leave the locks and the thread count of ThreadPoolExecutor invalid.
    """

    def __init__(self) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], object], SimpleQueue[BaseException | None]] | None] = SimpleQueue()
        self._thread = Thread(target=self._run_tasks, daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], object]) -> None:
        """Call `function` on the thread, wait for it, and raise its exception if it has one."""
        outcome: SimpleQueue[BaseException | None] = SimpleQueue()
        self._tasks.put((function, outcome))
        if error := outcome.get():
            raise error

    def close(self) -> None:
        """Wait for the pending calls, and end the thread."""
        self._tasks.put(None)
        self._thread.join()

    def _run_tasks(self) -> None:
        for function, outcome in iter(self._tasks.get, None):
            try:
                function()
            except BaseException as error:
                outcome.put(error)
            else:
                outcome.put(None)


class SequenceWriter:
    """Appends frames, in order, to the per-run files among `outputs`.

    The files are created with the first frame, so that a run that fails earlier leaves none. They are written on a
    thread of their own. KeyboardInterrupt is raised only on the main thread, so it cannot leave a frame partly written.
    """

    def __init__(
        self,
        output_directory: Path,
        outputs: Collection[OutputKind],
        frame_rate: float,
        box_classes: Sequence[Category],
        coco_ids: CocoIds | None,
    ) -> None:
        self._output_directory = output_directory
        self._outputs = outputs
        self._frame_rate = frame_rate
        self._box_classes = box_classes
        self._coco_ids = coco_ids
        self._exit_stack = ExitStack()
        self._worker = _WorkerThread()
        self._callbacks: list[FrameCallback] = []
        self._frame_count = 0
        self._is_closed = False
        self.files: dict[str, str] = {}  # the names of the created files, by output kind

    def write_frame(self, output: FrameOutput) -> None:
        """Append one frame to each file."""
        self._worker.call(partial(self._append_frame, output))

    def close(self) -> None:
        """Complete and close the files, after any frame that is still being written."""
        if self._is_closed:
            return
        self._is_closed = True
        with closing(self._worker):
            self._worker.call(self._exit_stack.close)

    def _append_frame(self, output: FrameOutput) -> None:
        if self._frame_count == 0:
            self._open_files()
        for append_frame in self._callbacks:
            append_frame(output)
        self._frame_count += 1

    def _open_files(self) -> None:
        """Create the file of each per-run output, and register the callback that appends a frame to it."""
        self.files = {kind: name for kind, name in _FILE_NAMES.items() if kind in self._outputs}
        if "video" in self.files:
            self._callbacks.append(self._open_video())
        if "jsonl" in self.files:
            self._callbacks.append(self._open_json_lines())
        if "csv" in self.files:
            self._callbacks.append(self._open_csv())
        if "coco" in self.files:
            # The images are first, because pycocotools rejects results for an image that is not listed.
            if self._coco_ids is None:
                self._callbacks.append(self._open_coco_images())
            self._callbacks.append(self._open_coco_results())
        if "rerun" in self.files:
            self._callbacks.append(self._open_rerun())

    def _open_video(self) -> FrameCallback:
        """Open the overlay video, and return the callback that appends a frame to it."""
        from depthfuse.io.video import VideoWriter

        writer = VideoWriter(self._output_directory / _FILE_NAMES["video"], self._frame_rate)
        self._exit_stack.callback(writer.close)

        def append_frame(output: FrameOutput) -> None:
            assert output.video_frame is not None
            writer.write(output.video_frame, output.result.get("time_s", self._frame_count / self._frame_rate))

        return append_frame

    def _open_json_lines(self) -> FrameCallback:
        file = self._open_text_file(_FILE_NAMES["jsonl"])
        return lambda output: file.write(json.dumps(output.result) + "\n")

    def _open_csv(self) -> FrameCallback:
        """Create the CSV file with its header, and return the callback that appends a row for each object."""
        # Excel requires the byte order mark to decode UTF-8.
        writer = csv.writer(self._open_text_file(_FILE_NAMES["csv"], encoding="utf-8-sig"))
        writer.writerow(CSV_HEADER)
        return lambda output: writer.writerows(build_csv_rows(output.result))

    def _open_coco_results(self) -> FrameCallback:
        writer = CocoResultsWriter(self._open_text_file(COCO_RESULTS_FILE), self._box_classes, self._coco_ids)
        return self._exit_stack.enter_context(closing(writer)).write_frame

    def _open_coco_images(self) -> FrameCallback:
        writer = CocoImagesWriter(self._open_text_file(COCO_IMAGES_FILE), self._box_classes)
        return self._exit_stack.enter_context(closing(writer)).write_frame

    def _open_rerun(self) -> FrameCallback:
        from depthfuse.inference.writers.rerun_writer import RerunWriter

        writer = RerunWriter(self._output_directory / _FILE_NAMES["rerun"])
        return self._exit_stack.enter_context(closing(writer)).write_frame

    def _open_text_file(self, name: str, encoding: str = "utf-8") -> IO[str]:
        """Open a line-buffered file, which another process can read while the run continues."""
        path = self._output_directory / name
        return self._exit_stack.enter_context(
            path.open("w", buffering=1, encoding=encoding, errors="backslashreplace", newline="")
        )

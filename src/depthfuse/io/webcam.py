"""Captures frames from a webcam."""

import time
from collections.abc import Iterator
from threading import Condition, Thread
from typing import Any

import cv2
from numpy.typing import NDArray

from depthfuse.errors import FileError
from depthfuse.io.images import DecodedImage

_DEFAULT_FRAME_RATE = 30.0


class Webcam:
    """Captures in a background thread and keeps only the latest frame, so that a slow consumer adds no latency."""

    def __init__(self, index: int) -> None:
        self.name = f"webcam:{index}"
        self._capture = cv2.VideoCapture(index)
        if not self._capture.isOpened():
            raise FileError(self.name, "cannot be opened.", "Check its index, and that no other program is using it.")
        self.frame_rate = max(self._capture.get(cv2.CAP_PROP_FPS), 0) or _DEFAULT_FRAME_RATE
        self._condition = Condition()
        self._is_running = True
        self._latest_frame: tuple[float, NDArray] | None = None  # the time in seconds, and BGR pixels
        self._capture_thread = Thread(target=self._capture_frames, daemon=True)

    def read_images(self) -> Iterator[tuple[float, DecodedImage]]:
        """Start capturing, and yield (seconds since the first frame, image) indefinitely."""
        self._capture_thread.start()
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._latest_frame is not None or not self._is_running)
                frame = self._latest_frame
                self._latest_frame = None
            if frame is None:
                raise FileError(self.name, "has stopped sending frames.", "Check its cable.")
            time_s, bgr = frame
            rgb: Any = cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB)
            yield time_s, DecodedImage(rgb, rgb.shape[:2])

    def close(self) -> None:
        """Stop capturing and release the device."""
        self._is_running = False
        if self._capture_thread.is_alive():
            self._capture_thread.join()
        self._capture.release()

    def _capture_frames(self) -> None:
        """Store each captured frame in `_latest_frame`, until `close` is called or a capture fails."""
        start_time = None
        while self._is_running:
            try:
                has_frame, bgr = self._capture.read()
            except cv2.error:
                has_frame = False
            capture_time = time.monotonic()
            if start_time is None:
                start_time = capture_time
            with self._condition:
                if has_frame:
                    self._latest_frame = (capture_time - start_time, bgr)
                else:
                    self._is_running = False
                self._condition.notify()

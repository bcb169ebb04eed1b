"""The loss and the learning rate over the steps of a stage."""

import csv
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from depthfuse.io.files import read_csv_rows

HISTORY_FILE = "history.csv"

_MAX_POINTS = 500


@dataclass
class History:
    """A training curve whose sampling interval doubles whenever it exceeds _MAX_POINTS points."""

    smoothed_loss: float | None = None  # an exponential moving average
    elapsed_s: float = 0.0
    step_interval: int = 1
    points: list[tuple[int, float, float]] = field(default_factory=list)  # step, loss, learning rate factor

    def state_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable state for a checkpoint. The keys are a saved format."""
        return {
            "loss": self.smoothed_loss,
            "seconds": self.elapsed_s,
            "every": self.step_interval,
            "points": self.points,
        }

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """Return the history that `state_dict` described."""
        return cls(state["loss"], state["seconds"], state["every"], state["points"])

    def update_loss(self, loss: float) -> None:
        """Add one step's loss to the moving average."""
        self.smoothed_loss = loss if self.smoothed_loss is None else 0.95 * self.smoothed_loss + 0.05 * loss

    def record_step(self, step: int, lr_factor: float) -> None:
        """Append a point if `step` is a multiple of the sampling interval."""
        if step % self.step_interval == 0 and self.smoothed_loss is not None:
            self.points.append((step, round(self.smoothed_loss, 5), round(lr_factor, 5)))
        if len(self.points) > _MAX_POINTS:
            self.step_interval *= 2
            self.points = [point for point in self.points if point[0] % self.step_interval == 0]

    def write_csv(self, directory: Path) -> None:
        """Write the points to history.csv in `directory`."""
        with (directory / HISTORY_FILE).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("step", "loss", "rate"), *self.points])


def read_history(directory: Path) -> list[list[float]]:
    """Return the [step, loss, learning rate factor] rows of history.csv in `directory`."""
    return [list(map(float, cells)) for _, cells in read_csv_rows(directory / HISTORY_FILE)[1:]]

"""Parses `--init`: a saved model, or one part of it, to initialize a network from."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from depthfuse.config.model_store import SavedModel
from depthfuse.errors import DepthfuseError
from depthfuse.io.files import PathLike
from depthfuse.options.choices import MODEL_PARTS


@dataclass(frozen=True)
class InitSource:
    """One `--init` argument."""

    model: SavedModel
    name: str  # for messages and records; in a resumed run, `model` is the run's own copy
    part: str | None = None  # None selects all compatible parts

    def __str__(self) -> str:
        return f"{self.name}:{self.part}" if self.part else self.name

    def provides_part(self, part: str) -> bool:
        """Return whether this source selects `part`."""
        return self.part in (None, part)

    @property
    def provides_adapters(self) -> bool:
        """Whether this source selects a part that depends on its backbone's weights."""
        return self.provides_part("colour") or self.provides_part("estimator")


def parse_init_source(argument: PathLike, find_model: Callable[[PathLike], SavedModel]) -> InitSource:
    """Parse MODEL or MODEL:PART, and resolve MODEL with `find_model`."""
    name, colon, part = str(argument).rpartition(":")
    if colon and part in MODEL_PARTS:
        return InitSource(find_model(name), name, part)
    # A single letter before the colon is a Windows drive.
    if len(name) > 1 and part.isalpha() and not Path(argument).exists():
        raise DepthfuseError(f"--init {argument} names an unknown part. Choose from: {', '.join(MODEL_PARTS)}.")
    return InitSource(find_model(argument), str(argument))

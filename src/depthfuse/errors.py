"""The exceptions raised for invalid input, and validators for simple options."""

import math
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class DepthfuseError(Exception):
    """Invalid input. The message names the file or option, the problem and the fix."""

    def _rewrite_message(self, rewrite: Callable[[str], str]) -> None:
        """Apply `rewrite` to the text of the message in place, which keeps the type and the traceback."""
        self.args = tuple(rewrite(part) if isinstance(part, str) else part for part in self.args)


class ArgumentError(DepthfuseError, TypeError):
    """An argument that is unknown, missing or of the wrong type."""


class FileError(DepthfuseError):
    """Invalid input in one file. The parts of the message are separate so that `check` can group errors."""

    def __init__(self, file: object, problem: str = "", fix: str = "") -> None:
        super().__init__(file, problem, fix)
        self.file = str(file)
        self.problem = problem
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.file} {self.problem} {self.fix}".rstrip()

    def _rewrite_message(self, rewrite: Callable[[str], str]) -> None:
        self.problem = rewrite(self.problem)
        self.fix = rewrite(self.fix)
        self.args = (self.args[0], self.problem, self.fix)


class DepthUnitError(FileError):
    """The assumed depth unit is implausible. Unlike other file errors, it stops a run over many files."""


def format_validation_error(error: ValidationError) -> str:
    """Return the first error in pydantic's report as "field: message"."""
    first_error = error.errors()[0]
    field = ".".join(str(part) for part in first_error["loc"])
    return f"{field}: {first_error['msg']}" if field else first_error["msg"]


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Raise DepthfuseError, naming `option`, unless `value` is in `choices`."""
    if value not in choices:
        raise DepthfuseError(f"{option} {value} is unknown. Choose from: {', '.join(choices)}.")


def require_positive(option: str, value: float | None) -> None:
    """Raise DepthfuseError, naming `option`, unless `value` is None or a finite number above 0."""
    if value is not None and not 0 < value < math.inf:
        raise DepthfuseError(f"{option} {value} is out of range. Give a finite number above 0.")

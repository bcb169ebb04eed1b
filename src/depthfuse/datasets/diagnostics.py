"""Collects a dataset's errors and warnings, so that one run reports all of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, Self, TypedDict

from depthfuse.errors import DepthfuseError, FileError
from depthfuse.progress import log

Severity = Literal["error", "warning"]
_GroupKey = tuple[Severity, str]  # the severity and the fix

_MAX_STORED_PER_GROUP = 1000
_MAX_PRINTED_PER_GROUP = 5


class DiagnosticRecord(TypedDict):
    """One entry of `problems` in the report of `check`."""

    severity: Severity
    file: str
    problem: str
    fix: str
    files: list[str]  # all affected files, starting with `file`


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """An error, which would make training incorrect, or a warning about a condition that training tolerates."""

    severity: Severity
    file: str
    problem: str
    fix: str
    files: tuple[str, ...] = ()  # all affected files, if there are several

    @classmethod
    def from_error(cls, error: FileError, severity: Severity = "error") -> Self:
        """Return the diagnostic with the file, problem and fix of `error`."""
        return cls(severity, error.file, error.problem, error.fix)

    def to_record(self) -> DiagnosticRecord:
        """Return the diagnostic as a JSON-serializable dict."""
        return {
            "severity": self.severity,
            "file": self.file,
            "problem": self.problem,
            "fix": self.fix,
            "files": list(self.files or [self.file]),
        }


class Diagnostics:
    """Unique diagnostics, grouped by severity and fix.

    A diagnostic that is added with a `split` is discarded unless `splits` is None or contains that split.
    """

    def __init__(self, splits: Collection[str] | None = None) -> None:
        self.splits = splits
        self._groups: dict[_GroupKey, dict[Diagnostic, None]] = {}  # each value is an ordered set
        self._overflow_counts: Counter[_GroupKey] = Counter()

    @property
    def has_errors(self) -> bool:
        """Whether an error has been added."""
        return self.count("error") > 0

    def add(self, diagnostic: Diagnostic, split: str | None = None) -> None:
        """Store `diagnostic`, or only count it if its group is full."""
        if split is not None and self.splits is not None and split not in self.splits:
            return
        key = (diagnostic.severity, diagnostic.fix)
        group = self._groups.setdefault(key, {})
        if len(group) < _MAX_STORED_PER_GROUP:
            group[diagnostic] = None
        else:
            self._overflow_counts[key] += 1

    def add_error(self, file: object, problem: str, fix: str, split: str | None = None) -> None:
        """Add an error. `problem` is the predicate of a sentence whose subject is `file`."""
        self.add(Diagnostic("error", str(file), problem, fix), split)

    def add_warning(self, file: object, problem: str, fix: str, split: str | None = None) -> None:
        """Add a warning. `problem` is the predicate of a sentence whose subject is `file`."""
        self.add(Diagnostic("warning", str(file), problem, fix), split)

    def add_for_files(
        self, severity: Severity, files: Sequence[object], problem: str, fix: str, split: str | None = None
    ) -> None:
        """Add one diagnostic that applies to all `files`, or none if `files` is empty."""
        names = tuple(map(str, files[:_MAX_STORED_PER_GROUP]))
        if len(names) == 1:
            self.add(Diagnostic(severity, names[0], problem, fix), split)
        elif names:
            problem = f"{problem} The same applies to {len(files) - 1} more."
            self.add(Diagnostic(severity, names[0], problem, fix, names), split)

    @contextmanager
    def capture_errors(self, split: str | None = None, severity: Severity = "error") -> Iterator[None]:
        """Suppress a FileError that the block raises, and add it as a diagnostic."""
        try:
            yield
        except FileError as error:
            self.add(Diagnostic.from_error(error, severity), split)

    def count(self, severity: Severity) -> int:
        """Return the number of diagnostics of `severity`, including those that were not stored."""
        return sum(len(group) + self._overflow_counts[key] for key, group in self._groups.items() if key[0] == severity)

    def to_records(self) -> list[DiagnosticRecord]:
        """Return the stored diagnostics group by group, with errors before warnings."""
        return self._get_records("error") + self._get_records("warning")

    def raise_on_errors(self) -> None:
        """Remove all diagnostics, log the warnings, and raise one DepthfuseError if there are errors."""
        warnings = format_records(self._get_records("warning"))
        errors = format_records(self._get_records("error"))
        self._groups = {}
        for warning in warnings:
            log.warning("Warning: %s", warning)
        if errors:
            raise DepthfuseError("\n".join(errors))

    def _get_records(self, severity: Severity) -> list[DiagnosticRecord]:
        groups = (group for key, group in self._groups.items() if key[0] == severity)
        return [diagnostic.to_record() for group in groups for diagnostic in group]


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` with the matching form of a noun. `plural` defaults to `singular` with an s."""
    return f"1 {singular}" if count == 1 else f"{count} {plural or singular + 's'}"


def group_records(records: Iterable[DiagnosticRecord]) -> list[list[DiagnosticRecord]]:
    """Group `records` by severity and fix, in order of first occurrence."""
    groups: dict[_GroupKey, list[DiagnosticRecord]] = {}
    for record in records:
        groups.setdefault((record["severity"], record["fix"]), []).append(record)
    return list(groups.values())


def format_records(records: Iterable[DiagnosticRecord]) -> list[str]:
    """Return one paragraph for each group of `records`: its first few problems, followed by the fix."""
    return [_format_group(group) for group in group_records(records)]


def _format_group(group: list[DiagnosticRecord]) -> str:
    """Return the first `_MAX_PRINTED_PER_GROUP` problems in `group`, followed by their common fix."""
    lines = [f"{record['file']} {record['problem']}" for record in group[:_MAX_PRINTED_PER_GROUP]]
    if len(group) > _MAX_PRINTED_PER_GROUP:
        lines.append(f"... and {len(group) - _MAX_PRINTED_PER_GROUP} more, which `depthfuse check` lists in full.")
    files = group[0]["files"]
    if other_files := files[1:_MAX_PRINTED_PER_GROUP]:
        if len(files) > _MAX_PRINTED_PER_GROUP:
            other_files.append("...")
        lines[0] += f" ({', '.join(other_files)})"
    separator = "\n  " if len(lines) > 1 else " "
    return separator.join([*lines, group[0]["fix"]])

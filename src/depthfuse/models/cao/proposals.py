"""R-CNN's region proposals: precomputed ones, or those of selective search. This module imports no PyTorch."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from depthfuse.io.disk_cache import DiskCache, get_or_compute
from depthfuse.io.files import PathLike
from depthfuse.io.precomputed import PROPOSAL_SUFFIXES, PrecomputedFiles, read_proposals
from depthfuse.progress import log
from depthfuse.structures import Frame


class RcnnProposalSource:
    """A `ProposalSource` that returns a frame's own proposals, else those in `directory`, else selective search's."""

    def __init__(
        self, max_count: int, directory: PathLike | None = None, *, use_cache: bool, trained_on_files: bool = False
    ) -> None:
        """If `trained_on_files` is true, the first use of selective search logs a warning."""
        self._max_count = max_count
        self._files = None if directory is None else PrecomputedFiles(directory, PROPOSAL_SUFFIXES)
        self._cache = DiskCache("proposals") if use_cache else None
        self._is_warning_pending = trained_on_files

    @property
    def reads_files(self) -> bool:
        """Whether the proposals come from the user's files."""
        return self._files is not None

    def __call__(self, frame: Frame) -> NDArray[np.float32]:
        """Return up to `max_count` xyxy boxes in pixels, best first."""
        if frame.proposals is not None:
            return frame.proposals[: self._max_count]
        if self._files is not None:
            return read_proposals(self._files.find_file(frame.name), frame)[: self._max_count]
        return self._search_proposals(frame)

    def _search_proposals(self, frame: Frame) -> NDArray[np.float32]:
        """Return the result of selective search on `frame`, from the disk cache if it is there."""
        from depthfuse.models.cao.selective_search import run_selective_search

        if self._is_warning_pending:
            log.warning(
                "This model was trained on precomputed proposals. Without --proposals, it uses selective search."
            )
            self._is_warning_pending = False
        search = partial(run_selective_search, max_count=self._max_count)
        return get_or_compute(self._cache, f"selective search {self._max_count}", search, frame.rgb)

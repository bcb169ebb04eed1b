"""Reads training frames together with their estimated depth and region proposals."""

import time
from dataclasses import dataclass, replace
from statistics import median

from depthfuse.datasets.dataset import Dataset, Sample
from depthfuse.datasets.validation.statistics import sample_evenly
from depthfuse.errors import DepthfuseError
from depthfuse.inference.depth_estimators import DepthEstimator
from depthfuse.io.depth_statistics import compute_median_depth
from depthfuse.io.frames import resize_depth_to_image
from depthfuse.progress import track_progress
from depthfuse.structures import Frame, ProposalSource
from depthfuse.training import distributed

_MEDIAN_FRAME_COUNT = 16


@dataclass(frozen=True)
class FrameLoader:
    """Reads a dataset's frames, and adds the inputs that are computed for them: estimated depth and proposals."""

    estimator: DepthEstimator | None = None
    proposal_source: ProposalSource | None = None

    @property
    def computes_inputs(self) -> bool:
        """Whether there is an estimator or a proposal source."""
        return self.estimator is not None or self.proposal_source is not None

    def read_frame(self, dataset: Dataset, sample: Sample) -> Frame:
        """Return the frame of `sample`. With an estimator, `depth_m` holds the estimate."""
        frame = dataset.read(sample)
        if self.estimator is not None:
            frame = replace(frame, depth_m=resize_depth_to_image(self.estimator(frame), frame))
        if self.proposal_source is not None:
            frame = replace(frame, proposals=self.proposal_source(frame))
        return frame

    def fill_caches(self, dataset: Dataset, deadline: float) -> None:
        """Compute every frame's inputs now, so that an invalid file fails early and all steps take equal time."""
        if not self.computes_inputs:
            return
        samples = distributed.shard_items(dataset.samples)
        for sample in track_progress(samples, len(samples), "Estimates and proposals"):
            self.read_frame(dataset, sample)
            if time.monotonic() > deadline:
                raise DepthfuseError(
                    f"--minutes ran out while computing depth estimates or proposals for {len(dataset.samples)} "
                    "frames. Increase it; cached results are reused."
                )

    def compute_median_estimate(self, dataset: Dataset) -> float:
        """Return the median of the estimator's depth over a few frames, or 1 without an estimator."""
        if self.estimator is None:
            return 1.0
        samples = sample_evenly(list(dataset.samples), _MEDIAN_FRAME_COUNT)
        depth_maps = (self.read_frame(dataset, sample).depth_m for sample in samples)
        return median(compute_median_depth(depth) or 1.0 for depth in depth_maps if depth is not None)

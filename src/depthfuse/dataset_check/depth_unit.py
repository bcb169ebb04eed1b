"""Validates a dataset's assumed depth unit and alignment on a few frames, by the rules that `predict` applies."""

from collections.abc import Callable
from functools import partial

import numpy as np

from depthfuse.config.model_store import SavedModel, find_model
from depthfuse.datasets.dataset import Sample
from depthfuse.datasets.diagnostics import Diagnostic, Diagnostics
from depthfuse.datasets.validation.checks import DatasetValidation
from depthfuse.datasets.validation.statistics import sample_evenly
from depthfuse.errors import DepthUnitError
from depthfuse.inference.depth_unit_check import SAMPLE_FRAME_COUNT
from depthfuse.inference.depth_validation import ReferenceEstimator, UnitValidator
from depthfuse.io.depth_alignment import find_misalignment
from depthfuse.options.choices import DEFAULT_MODEL, BackendName
from depthfuse.structures import Frame


def validate_depth_unit(
    validation: DatasetValidation,
    diagnostics: Diagnostics,
    threads: int | None,
    *,
    use_pytorch: bool,
    find_model: Callable[[str], SavedModel] = find_model,
) -> None:
    """Add an error if the depth is misaligned, and one if its unit is neither stated nor confirmed.

    `use_pytorch` saves the time of building an ONNX graph, for a caller that imports PyTorch anyway. A run passes a
    `find_model` that returns its own copy of the bundled model.
    """
    columns = validation.statistics.frames
    indices = np.argsort(columns["median_depth_m"], kind="stable")
    indices = indices[columns["median_depth_m"][indices] > 0]
    assumed_indices = indices[columns["is_unit_assumed"][indices] == 1].tolist()

    def read_frames(frame_indices: list[int]) -> list[Frame]:
        samples = [validation.dataset.samples[index] for index in frame_indices]
        # Without the annotations, which may be invalid.
        return [
            validation.dataset.read(Sample(item.split, item.rgb, item.depth, camera=item.camera)) for item in samples
        ]

    frames = read_frames(sample_evenly(indices.tolist(), SAMPLE_FRAME_COUNT))
    if (misalignment := find_misalignment([frame for frame in frames if frame.is_alignment_assumed])) is not None:
        diagnostics.add(Diagnostic.from_error(misalignment))

    backend: BackendName | None = "pytorch" if use_pytorch else None
    reference = ReferenceEstimator(partial(find_model, DEFAULT_MODEL), threads=threads, backend=backend)
    sample_indices = sample_evenly(assumed_indices, SAMPLE_FRAME_COUNT)
    unit_validator = UnitValidator(reference, None, partial(read_frames, sample_indices))
    try:
        # Frames in another unit than the rest have the largest or the smallest median.
        for frame in read_frames(assumed_indices[-1:] + assumed_indices[:1]):
            unit_validator.validate_frame(frame)
    except DepthUnitError as error:
        diagnostics.add(Diagnostic.from_error(error))

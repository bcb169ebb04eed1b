"""Loads a saved model (`load`), and predicts the mask, the objects and the depth of one frame (`Model`)."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import starmap, tee
from typing import Any, Self

import numpy as np

from depthfuse.config.architecture import MAX_DETECTIONS, MIN_MASK_SCORE
from depthfuse.config.depth_input import AuxiliaryModality
from depthfuse.config.model_store import SavedModel, find_model
from depthfuse.errors import DepthfuseError, require_choice, require_positive
from depthfuse.inference.backends import (
    GraphValues,
    InferenceBackend,
    open_backend,
    resolve_precision,
    select_backend,
)
from depthfuse.inference.backends.batches import run_frames
from depthfuse.inference.depth_estimators import DepthEstimator, PrecomputedDepthEstimator, resolve_depth_estimator
from depthfuse.inference.depth_selection import (
    select_reported_depth,
    validate_depth_source,
)
from depthfuse.inference.depth_unit_check import apply_training_unit
from depthfuse.inference.depth_validation import AlignmentValidator, ReferenceEstimator, UnitValidator
from depthfuse.inference.graph_request import GraphRequest, RequestBuilder
from depthfuse.inference.image_inputs import ImageInputs, get_image_inputs, name_image_index, split_batch
from depthfuse.inference.inference_result import InferenceResult
from depthfuse.inference.postprocessing import Postprocessor
from depthfuse.inference.prediction import Prediction
from depthfuse.io.calibration import read_calibration
from depthfuse.io.depth_units import DepthFormat
from depthfuse.io.extrinsics import reject_pose_options
from depthfuse.io.files import PathLike
from depthfuse.io.frames import FrameReadOptions, read_frame
from depthfuse.io.precomputed import read_precomputed_depth, read_proposals
from depthfuse.options.choices import (
    DEFAULT_CONF,
    DEFAULT_MODEL,
    BackendName,
    DepthSource,
    GraphPrecision,
    InputSize,
    Precision,
    parse_gpu_index,
)
from depthfuse.options.commands import InferenceOptions, LoadOptions, PredictBatchOptions, PredictOptions
from depthfuse.options.declaration import expand_method_options, expand_options
from depthfuse.options.groups import BackendOptions
from depthfuse.options.lazy_types import MaybeNone
from depthfuse.progress import log
from depthfuse.structures import IGNORE_INDEX, Frame


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """How a saved model is run, and where its depth estimates and region proposals come from."""

    backend: BackendName | None = None  # None for the default on `device`
    device: str = "auto"
    threads: int | None = None
    precision: Precision | None = None  # None for the precision that is saved with the model
    estimator: DepthEstimator | PathLike | None = None  # replaces the one that the model was trained with
    proposals: PathLike | None = None  # a directory of precomputed region proposals
    use_cache: bool = False  # whether to store estimates, proposals and features on disk, for frames that recur

    @classmethod
    def from_options(cls, options: BackendOptions, **overrides: Any) -> Self:
        """Return the values of a command's `options` that have the same names, except for those in `overrides`."""
        names = [field.name for field in fields(cls) if hasattr(options, field.name)]
        return cls(**{name: getattr(options, name) for name in names} | overrides)


@expand_options(LoadOptions)
def load(options: LoadOptions) -> Model:
    """Load a model for prediction.

    The model runs on the CPU in ONNX Runtime, unless `backend` or `device` is given. `estimator` replaces the depth
    estimator that the model was trained with.

    Returns:
        The loaded model.
    """
    return Model(find_model(options.name), ModelOptions.from_options(options))


class Model:
    """A loaded model. Obtain one from `load`. Only its methods `predict` and `predict_batch` are public.

    Attributes:
        name: The name of a bundled model, or else the absolute path of the model's directory or exported file.
        mask_classes: The class names of the semantic mask, or None if the model does not segment.
        box_classes: The class names of the detector, or None if the model does not detect.
        suggested_conf: The score threshold with the best F1 on the validation split, or None if it is unknown.
        precision: The precision in which the model runs, "int8", "fp16" or "fp32".
        config: The contents of the model's config.json.
        saved: The model's config and the location of its files.
    """

    def __init__(
        self, saved: SavedModel, options: ModelOptions | None = None, backend: InferenceBackend | None = None
    ) -> None:
        """Open a backend for `saved`, or use `backend`, which may hold weights that are not saved yet."""
        if not isinstance(saved, SavedModel):
            raise DepthfuseError("A Model is not constructed directly. Call depthfuse.load with the model's name.")
        options = options or ModelOptions()
        architecture = saved.config.architecture
        require_positive("--threads", options.threads)
        require_choice("precision", options.precision or "fp32", architecture.precisions)

        self._options = options
        self.saved = saved
        self.name = saved.name
        self.config = saved.config
        self.mask_classes: list[str] | MaybeNone = [category.name for category in architecture.mask_classes] or None
        self.box_classes: list[str] | MaybeNone = [category.name for category in architecture.box_classes] or None
        self.suggested_conf = self.config.suggested_conf
        self._reference = ReferenceEstimator(
            partial(find_model, DEFAULT_MODEL), options.device, options.threads, options.backend
        )
        self._call_validator = UnitValidator(self._reference, self.config, scope="calls")
        self._alignment_validator = AlignmentValidator()
        self._proposal_source = architecture.create_proposal_source(
            options.proposals,
            use_cache=options.use_cache,
            trained_on_files=bool(self.config.training.get("supplied_proposals")),
        )
        if options.proposals is not None:
            self._require_proposal_input()
        self._estimator = resolve_depth_estimator(
            saved, options.estimator, options.device, options.threads, options.backend, use_cache=options.use_cache
        )
        self.precision: GraphPrecision = "fp32"
        if backend is None:
            self.precision = resolve_precision(saved, options.device, options.backend, options.precision)
            backend = open_backend(
                saved, options.device, options.threads, self.precision, options.backend, use_cache=options.use_cache
            )
        self._backend = backend
        self._requests = RequestBuilder(saved, self._estimator, self._proposal_source)

    def __repr__(self) -> str:
        tasks = ",".join(self.config.tasks)
        return f"<Model {self.name!r} tasks={tasks} device={self._options.device} precision={self.precision}>"

    def __fspath__(self) -> str:
        """Return the path of the model's directory or exported file."""
        return str(self.saved.export_path or self.saved.directory)

    @property
    def frame_digests(self) -> list[str]:
        """The digests of the frames on which the model or its depth estimator was trained."""
        if self._estimator is None:
            return self.config.frame_digests
        return self.config.frame_digests + self._estimator.frame_digests

    @expand_method_options(PredictOptions)
    def predict(self, options: PredictOptions) -> Prediction:
        """Predict the mask, the objects and the depth of one image. Several threads may call it concurrently.

        Returns:
            The prediction, at the resolution of `rgb`.
        """
        postprocessor, read_options = self._parse_options(options)
        image = get_image_inputs(options)
        frame = self._read_frame(image, read_options)
        return _clear_array_path(self.predict_frame(frame, postprocessor, options.size, options.depth_source), image)

    @expand_method_options(PredictBatchOptions)
    def predict_batch(self, options: PredictBatchOptions) -> list[Prediction]:
        """Predict several images, with the same results as one call of `predict` for each, and in less time.

        The error for an invalid image states its index.

        Returns:
            One prediction for each image, in order.
        """
        images = split_batch(options)
        postprocessor, read_options = self._parse_options(options)

        def read_request(index: int, image: ImageInputs) -> GraphRequest:
            with name_image_index(index):
                frame = self._read_frame(image, read_options)
                return self._build_request(frame, postprocessor, options.size, options.depth_source)

        # Only the graph runs concurrently, because the validation of a frame depends on the frames before it.
        requests, submitted_requests = tee(starmap(read_request, enumerate(images)))
        graph_inputs = (request.inputs for request in submitted_requests)
        predictions = []
        with closing(run_frames(self._backend, graph_inputs, len(images))) as graph_outputs:
            for index, (request, outputs) in enumerate(zip(requests, graph_outputs, strict=True)):
                with name_image_index(index):
                    prediction = self._complete_prediction(request, outputs, postprocessor)
                predictions.append(_clear_array_path(prediction, images[index]))
        return predictions

    def _parse_options(self, options: InferenceOptions) -> tuple[Postprocessor, FrameReadOptions]:
        """Validate `options`, and return the settings that all images share."""
        self.validate_depth_source(options.depth_source)
        if options.camera is None:
            reject_pose_options({"--to-robot": options.to_robot})
        postprocessor = Postprocessor.from_options(self.config, options)
        read_options = FrameReadOptions(
            camera=None if options.camera is None else read_calibration(options.camera),
            depth_format=apply_training_unit(DepthFormat.from_options(options), self.config),
            modality=self.config.architecture.modality,
            allow_gray16=options.depth_source in ("estimated", "none"),
        )
        return postprocessor, read_options

    def _build_request(
        self, frame: Frame, postprocessor: Postprocessor, size: InputSize | None, depth_source: DepthSource
    ) -> GraphRequest:
        return self._requests.build_request(
            frame, size, depth_source, postprocessor.nms_iou, postprocessor.min_mask_score
        )

    def _complete_prediction(
        self,
        request: GraphRequest,
        outputs: GraphValues,
        postprocessor: Postprocessor,
        unit_validator: UnitValidator | None = None,
    ) -> Prediction:
        """Return the prediction for the graph's `outputs`."""
        result = self._read_result(request, outputs, unit_validator)
        _warn_about_detection_limit(request.frame, result, postprocessor)
        return self.build_prediction(request.frame, result, postprocessor)

    def _read_frame(self, inputs: ImageInputs, read_options: FrameReadOptions) -> Frame:
        """Return the frame of `inputs`. Its image is a copy, because a camera loop may reuse the caller's buffer."""
        if inputs.extra is not None:
            self.require_auxiliary_modality()
        frame = read_frame(inputs.rgb, inputs.depth, read_options, auxiliary_input=inputs.extra)
        frame = replace(frame, rgb=frame.rgb.copy())
        if inputs.estimate is not None:
            if not isinstance(self._estimator, PrecomputedDepthEstimator):
                raise DepthfuseError("This model was not trained on precomputed depth maps. Omit `estimate`.")
            precomputed_depth = read_precomputed_depth(inputs.estimate, self._estimator.kind, frame)
            frame = replace(frame, precomputed_depth=precomputed_depth)
        if inputs.proposals is not None:
            self._require_proposal_input()
            frame = replace(frame, proposals=read_proposals(inputs.proposals, frame))
        return frame

    def validate_options(self, options: object) -> None:
        """Report those of a command's `options` that cannot be applied, because the model is already loaded."""
        for name in ("estimator", "proposals"):
            if getattr(options, name, None) is not None:
                raise DepthfuseError(f"`{name}` does not apply to a loaded model. Give its `name` as `model`.")
        own_device = "cpu" if parse_gpu_index(self._options.device) is None else self._options.device
        own_backend = select_backend(self.saved, self._options.device, self._options.backend)
        own_values = {
            "backend": own_backend,
            "device": own_device,
            "threads": self._options.threads,
            "precision": self.precision,
        }
        for name, own_value in own_values.items():
            value = getattr(options, name, None)
            if value not in (None, "auto", own_value):
                log.warning("%s=%r is ignored: the loaded model has %r. Give it to `load`.", name, value, own_value)

    def create_unit_validator(
        self, read_sample_frames: Callable[[], Iterable[Frame]] = tuple, *, is_video: bool = False
    ) -> UnitValidator:
        """Return the validator that the frames of one source share. `UnitValidator` describes the arguments."""
        return UnitValidator(self._reference, self.config, read_sample_frames, "video" if is_video else "directory")

    def predict_frame(
        self,
        frame: Frame,
        postprocessor: Postprocessor,
        size: InputSize | None = None,
        depth_source: DepthSource = "auto",
        unit_validator: UnitValidator | None = None,
    ) -> Prediction:
        """Return the prediction for a frame that is already read. Its own depth takes precedence over the estimate."""
        request = self._build_request(frame, postprocessor, size, depth_source)
        return self._complete_prediction(request, self._backend(request.inputs), postprocessor, unit_validator)

    def build_prediction(self, frame: Frame, result: InferenceResult, postprocessor: Postprocessor) -> Prediction:
        """Return the prediction for the `result` of `run_inference` on `frame`."""
        depth, depth_origin = select_reported_depth(frame, result)
        prediction = Prediction(
            mask=result.outputs.get("segment"),
            mask_classes=self.mask_classes,
            objects=None,
            box_classes=self.box_classes,
            depth=depth,
            depth_source=depth_origin,
            sensor_dropout=result.is_sensor_dropout,
            color_dropout=result.is_color_dropout,
            rgb=frame.rgb,
            camera=frame.camera,
            to_robot=postprocessor.to_robot,
            image_path=frame.name,
            mask_class_ids=[category.id for category in self.config.architecture.mask_classes] or None,
            void_id=self.config.void,
        )
        if postprocessor.min_score == 0:
            result = result.complete_detections()
        detections = result.outputs.get("detect")
        prediction = postprocessor.process_prediction(prediction, detections, frame, result.mask_confidence)
        return prediction if result.has_usable_input else _clear_mask_and_objects(prediction)

    def run_inference(
        self,
        frame: Frame,
        size: InputSize | None = None,
        depth_source: DepthSource = "auto",
        unit_validator: UnitValidator | None = None,
        nms_iou: float | None = None,
        min_mask_score: float = MIN_MASK_SCORE,
    ) -> InferenceResult:
        """Return the graph's outputs for `frame`. Raise FileError if its assumed unit or alignment is rejected.

        Without `unit_validator`, only a continuous camera loop shares a confirmation. With it, even depth that
        `depth_source` excludes is validated, since it may be the ground truth.
        """
        request = self._requests.build_request(frame, size, depth_source, nms_iou, min_mask_score)
        return self._read_result(request, self._backend(request.inputs), unit_validator)

    def _read_result(
        self, request: GraphRequest, outputs: GraphValues, unit_validator: UnitValidator | None
    ) -> InferenceResult:
        """Return the result for the graph's `outputs`, after validating the frame's assumed unit and alignment."""
        result = request.read_result(outputs, self._backend)
        if request.measured_depth_m is not None or unit_validator is not None:
            self._alignment_validator.validate_frame(request.frame)
            unit_validator = unit_validator or self._call_validator
            unit_validator.validate_frame(request.frame, lambda: result.resolve_estimate().estimate)
        return result

    def validate_depth(self, frame: Frame, unit_validator: UnitValidator, size: InputSize | None = None) -> None:
        """Validate the frame's assumed unit and alignment as `run_inference` does. The network may not run."""
        unvalidated_frame = replace(frame, is_unit_assumed=False, is_alignment_assumed=False)
        self._alignment_validator.validate_frame(frame)
        unit_validator.validate_frame(
            frame, lambda: self.run_inference(unvalidated_frame, size).resolve_estimate().estimate
        )

    def validate_depth_source(self, depth_source: str) -> None:
        """Raise DepthfuseError unless the model supports this value of --depth-source."""
        validate_depth_source(self.config.architecture, depth_source)

    def require_auxiliary_modality(self) -> None:
        """Raise DepthfuseError unless the model takes infrared or optical flow."""
        if not isinstance(self.config.architecture.depth_input, AuxiliaryModality):
            raise DepthfuseError("This model takes neither infrared nor optical flow. Omit --extra.")

    def _require_proposal_input(self) -> None:
        if self._proposal_source is None:
            raise DepthfuseError("Only an R-CNN takes region proposals. Omit --proposals.")


def find_saved_model(model: PathLike | Model, options: object) -> SavedModel:
    """Return the saved model of a command's argument `model`. A loaded one is validated against its `options`."""
    if not isinstance(model, Model):
        return find_model(model)
    model.validate_options(options)
    return model.saved


def open_model(model: PathLike | Model | None, saved: SavedModel, options: BackendOptions) -> Model:
    """Return a command's argument `model` if it is loaded, and otherwise load `saved` with its `options`."""
    return model if isinstance(model, Model) else Model(saved, ModelOptions.from_options(options))


def _clear_array_path(prediction: Prediction, image: ImageInputs) -> Prediction:
    """Return `prediction` without an `image_path` if its image was given as an array."""
    return replace(prediction, image_path=None) if isinstance(image.rgb, np.ndarray) else prediction


def _clear_mask_and_objects(prediction: Prediction) -> Prediction:
    """Return `prediction` without any object, and without a class at any pixel."""
    return replace(
        prediction,
        mask=None if prediction.mask is None else np.full_like(prediction.mask, IGNORE_INDEX),
        objects=None if prediction.objects is None else [],
    )


def _warn_about_detection_limit(frame: Frame, result: InferenceResult, postprocessor: Postprocessor) -> None:
    detections = result.outputs.get("detect")
    # With a lower threshold, the list is expected to be full.
    min_score = max(postprocessor.min_score, DEFAULT_CONF)
    if detections is not None and np.count_nonzero(detections.scores >= min_score) == MAX_DETECTIONS:
        log.warning("%s reaches the limit of %d objects, so some may be missing.", frame.name, MAX_DETECTIONS)

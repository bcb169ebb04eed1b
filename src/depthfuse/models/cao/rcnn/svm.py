"""R-CNN's classifiers: one linear SVM per class, with hard negatives mined in one pass over the training frames."""

import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC
from torchvision.ops import box_iou

from depthfuse.config.input_grid import CNN_GRID, Grid, fit_grid_to_aspect
from depthfuse.datasets.dataset import Sample
from depthfuse.errors import DepthfuseError
from depthfuse.models.cao.rcnn.network import RcnnNetwork, SvmHead
from depthfuse.models.cao.recipe import RcnnRecipe
from depthfuse.nn.box_coder import is_mostly_inside
from depthfuse.nn.devices import supports_bfloat16
from depthfuse.nn.preprocessing import resize_map_input, resize_rgb_input
from depthfuse.nn.serialization import convert_to_saved_dtypes
from depthfuse.progress import log, track_progress
from depthfuse.structures import Frame
from depthfuse.training.stage import StageConfig, StageContext

_NEGATIVE_IOU = 0.3
_RECALL_IOU = 0.5
# These four values are from Girshick et al., 2014. The paper's C assumes features of that mean norm.
_MEAN_FEATURE_NORM = 20.0
_HARD_MARGIN = -1.0001  # a negative with a higher margin is added
_EVICTION_MARGIN = -1.2  # a negative with a lower margin is removed after each fit
_NEGATIVES_PER_FIT = 2000
_NEGATIVES_FOR_FIRST_FIT = 200
_UNTRAINED_CLASS_LOGIT = -10


class HardNegativeMiner:
    """One class's SVM, which is refitted whenever enough new hard negatives have been added."""

    def __init__(self, positives: NDArray, feature_scale: float, recipe: RcnnRecipe) -> None:
        self.weights: NDArray | None = None  # for features that are multiplied by `feature_scale`
        self.bias = _HARD_MARGIN
        self._positives = positives
        self._feature_scale = feature_scale
        self._recipe = recipe
        self._negatives: list[NDArray] = []
        self._new_negative_count = 0

    def compute_margins(self, features: NDArray) -> NDArray:
        """Return the SVM's decision values for (N, features) unscaled `features`, or zeros before the first fit."""
        if self.weights is None:
            return np.zeros(len(features))
        return features @ (self._feature_scale * self.weights) + self.bias

    def add_negatives(self, features: NDArray, is_negative: NDArray[np.bool_]) -> None:
        """Store the negative rows of `features` that violate the margin, and refit if enough have accumulated."""
        hard_negatives = features[is_negative & (self.compute_margins(features) > _HARD_MARGIN)]
        self._negatives.append(hard_negatives.astype(np.float16))
        self._new_negative_count += len(hard_negatives)
        required_count = _NEGATIVES_FOR_FIRST_FIT if self.weights is None else _NEGATIVES_PER_FIT
        if self._new_negative_count >= required_count:
            self.fit()

    def fit(self) -> None:
        """Fit the SVM if there are new negatives, and then evict the easy ones."""
        if not self._new_negative_count:
            return
        negatives = np.concatenate(self._negatives)
        positive_count = len(self._positives)
        features = np.concatenate([self._positives, negatives], dtype=np.float64)
        features *= self._feature_scale
        svm = LinearSVC(
            C=self._recipe.svm_c,
            loss="hinge",
            intercept_scaling=self._recipe.svm_bias,
            class_weight={1: self._recipe.svm_positive_weight},
            tol=0.1,  # liblinear's default
            random_state=0,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm.fit(features, np.repeat([1, 0], [positive_count, len(negatives)]))
        self.weights = svm.coef_[0].astype(np.float32)
        self.bias = float(svm.intercept_[0])
        negative_margins = features[positive_count:] @ svm.coef_[0] + self.bias
        self._negatives = [negatives[negative_margins > _EVICTION_MARGIN]]
        self._new_negative_count = 0

    def fit_platt_scaling(self) -> tuple[float, float]:
        """Return the positive slope and the offset that map a margin to a logit.

        With the paper's C almost no margin exceeds 0, so uncalibrated scores would all be below `--conf`.
        """
        identity = 1.0, 0.0
        margins = self.compute_margins(np.concatenate([self._positives, *self._negatives], dtype=np.float32))
        is_positive = np.arange(len(margins)) < len(self._positives)
        margin_std = float(margins.std())
        if is_positive.all() or not margin_std:
            return identity
        regression = LogisticRegression().fit(margins[:, None] / margin_std, is_positive)
        slope = float(regression.coef_[0, 0]) / margin_std
        return (slope, float(regression.intercept_[0])) if slope > 0 else identity


def train_svms(network: RcnnNetwork, recipe: RcnnRecipe, stage: StageConfig, context: StageContext) -> dict[str, float]:
    """Fit `network.detection`, and return the entries for `training` in config.json.

    The positives are the ground-truth boxes. Mining stops at `context.deadline`.
    """
    network.load_state_dict(convert_to_saved_dtypes(network))  # the SVMs need the features of the saved weights
    network.to(context.device).eval()
    dataset = stage.data.train
    frame_order = np.random.default_rng(context.config.seed).permutation(len(dataset.samples))
    samples = [dataset.samples[index] for index in frame_order]

    positives, class_indices = _compute_positives(network, stage, samples, context.deadline)
    mean_norm = float(np.linalg.norm(positives.astype(np.float32), axis=1).mean())
    feature_scale = _MEAN_FEATURE_NORM / max(mean_norm, 1e-6)
    miners = {
        class_index: HardNegativeMiner(positives[class_indices == class_index], feature_scale, recipe)
        for class_index in np.unique(class_indices).tolist()
    }

    best_ious: list[NDArray] = []  # for each mined frame
    for sample in track_progress(samples, len(samples), "Mining"):
        if best_ious and time.monotonic() > context.deadline:
            log.warning(
                "--minutes ran out after mining hard negatives in %d frames. Increase it for a better model.",
                len(best_ious),
            )
            break
        best_ious.append(_mine_frame(network, stage.grid, stage.frame_loader.read_frame(dataset, sample), miners))
    _set_svm_weights(network.detection, miners, feature_scale)

    is_recalled = np.concatenate(best_ious) >= _RECALL_IOU
    recall = int(is_recalled.sum()) / max(1, len(is_recalled))
    log.info("The proposals cover %.0f%% of the training objects at an IoU of %g.", 100 * recall, _RECALL_IOU)
    return {"frames_mined": len(best_ious), "proposal_recall": round(recall, 4)}


def _compute_positives(
    network: RcnnNetwork, stage: StageConfig, samples: list[Sample], deadline: float
) -> tuple[NDArray[np.float16], NDArray[np.int64]]:
    """Return the (N, features) features and the class indices of all ground-truth boxes that are not crowds."""
    frame_loader = replace(stage.frame_loader, proposal_source=None)
    features = []
    class_indices = []
    for sample in track_progress(samples, len(samples), "Objects"):
        frame = frame_loader.read_frame(stage.data.train, sample)
        assert frame.boxes is not None
        is_object = ~frame.boxes.is_crowd
        features.append(_compute_region_features(network, stage.grid, frame, frame.boxes.boxes_xyxy[is_object]))
        class_indices.append(frame.boxes.class_indices[is_object])
        if time.monotonic() > deadline:
            raise DepthfuseError(
                "--minutes ran out before the SVMs were trained. Increase it; cached results are reused."
            )
    return np.concatenate(features), np.concatenate(class_indices)


def _mine_frame(network: RcnnNetwork, grid: Grid, frame: Frame, miners: dict[int, HardNegativeMiner]) -> NDArray:
    """Pass each class's negative proposals to its miner, and return each object's highest IoU with a proposal."""
    assert frame.proposals is not None
    assert frame.boxes is not None
    boxes = frame.boxes
    features = _compute_region_features(network, grid, frame, frame.proposals).astype(np.float32)
    proposals = torch.tensor(frame.proposals)
    iou = box_iou(proposals, torch.tensor(boxes.boxes_xyxy)).numpy()
    for class_index, miner in miners.items():
        has_class = boxes.class_indices == class_index
        is_in_crowd = is_mostly_inside(proposals, torch.tensor(boxes.boxes_xyxy[boxes.is_crowd & has_class])).numpy()
        is_negative = (iou[:, has_class].max(1, initial=0) < _NEGATIVE_IOU) & ~is_in_crowd
        miner.add_negatives(features, is_negative)
    return iou[:, ~boxes.is_crowd].max(0, initial=0)


def _compute_region_features(
    network: RcnnNetwork, grid: Grid, frame: Frame, boxes_xyxy: NDArray
) -> NDArray[np.float16]:
    """Return the features of `boxes_xyxy`, in pixels, with `frame` preprocessed as in inference."""
    device = network.detection.scale.device
    grid = fit_grid_to_aspect(grid, frame.aspect_ratio)
    depth_m = torch.zeros(1, 1) if frame.depth_m is None else torch.tensor(frame.depth_m)
    rgb_input = resize_rgb_input(torch.tensor(frame.rgb), grid, CNN_GRID).to(device)
    depth_input = resize_map_input(depth_m, grid, CNN_GRID.depth_pixels).to(device)
    with torch.autocast(device.type, torch.bfloat16, supports_bfloat16(device)):
        return network(rgb_input, depth_input, torch.tensor(boxes_xyxy / frame.box_scale)).cpu().numpy()


def _set_svm_weights(head: SvmHead, miners: dict[int, HardNegativeMiner], feature_scale: float) -> None:
    """Write the calibrated SVMs into `head`. A class without positives or without negatives is never detected."""
    layer = head.classes
    layer.weight.zero_()
    layer.bias.fill_(_UNTRAINED_CLASS_LOGIT)
    head.scale.fill_(feature_scale)
    for class_index, miner in miners.items():
        miner.fit()
        if miner.weights is not None:
            slope, offset = miner.fit_platt_scaling()
            layer.weight[class_index] = torch.from_numpy(slope * miner.weights)
            layer.bias[class_index] = slope * miner.bias + offset

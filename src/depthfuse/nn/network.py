"""The `Network` interface: what inference, serialization and `--init` require of every model family's network."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple, TypedDict

from torch import Tensor, nn

from depthfuse.io.disk_cache import DiskCache, compute_digest
from depthfuse.nn.domain import DomainRecorder
from depthfuse.options.choices import Task


class DetectionOutputs(NamedTuple):
    """A detection head's outputs before decoding."""

    class_logits: Tensor  # (B, classes, h, w); with anchors, (B, anchors, 1 + classes) with the background first
    box_regression: Tensor  # (B, 4, h, w) log ltrb distances; with anchors, (B, anchors, 4) offsets
    anchors: Tensor | None = None  # (anchors, 4) normalized cxcywh


class InstanceOutputs(NamedTuple):
    """An instance head's outputs, from which the mask of any detection is computed."""

    foreground_logits: Tensor  # (B, 1, h, w)
    descriptors: Tensor  # (B, channels, h, w), similar for the pixels of one object


class NetworkOutputs(TypedDict, total=False):
    """A network's outputs, keyed by task, and the embedding that accompanies a depth estimate."""

    segment: Tensor  # (B, classes, h, w) logits
    detect: DetectionOutputs
    instance: InstanceOutputs
    depth: Tensor  # (B, 1, h, w) log meters, estimated from RGB alone unless the image was restored
    embedding: Tensor  # (B, channels), the result of the network's `domain`


class BoxCandidates(NamedTuple):
    """One image's boxes before non-maximum suppression."""

    scores: Tensor  # (classes, N)
    boxes_xyxy: Tensor  # normalized; (N, 4), or (classes, N, 4) for class-specific boxes
    max_count: int = 600  # the number of top-scoring pairs of a class and a box that enter the suppression
    uses_box_voting: bool = False  # whether a box is replaced by the weighted mean of the boxes that overlap it


class SelectedBoxes(NamedTuple):
    """Some of one image's `BoxCandidates`, sorted by descending score."""

    boxes_xyxy: Tensor  # (N, 4) normalized
    class_indices: Tensor  # (N,)
    scores: Tensor  # (N,)
    candidate_indices: Tensor  # (N,) into the boxes of `BoxCandidates`

    def select(self, indices: Tensor) -> SelectedBoxes:
        """Return the boxes at `indices`."""
        return SelectedBoxes(*(values[indices] for values in self))


def compute_weights_digest(module: nn.Module) -> str:
    """Return a digest of the parameters and buffers of `module`."""
    return compute_digest({name: value.cpu() for name, value in module.state_dict().items()})


class Network(nn.Module, ABC):
    """The base class of all networks. The attribute names of submodules are the keys of saved weights."""

    # For each PART of `--init MODEL:PART`, the attribute paths of its submodules, such as ("backbone", "tokens").
    parts: ClassVar[Mapping[str, tuple[str, ...]]]
    # Whether the input shapes alone determine the kernels of `infer`, so that a CUDA graph can replay them.
    has_static_shapes: ClassVar[bool] = False

    def __init__(self) -> None:
        super().__init__()
        self.domain: DomainRecorder | None = None  # set by a network that estimates depth in meters
        # Maps RGB and depth of equal size to the RGB input of `infer`, and to (B,) whether it has changed each image.
        self.restorer: nn.Module | None = None
        # Set once the weights are final, by a caller that will process the same frames again.
        self.feature_cache: DiskCache | None = None
        self._weight_digests: dict[nn.Module, str] = {}

    @abstractmethod
    def infer(self, rgb: Tensor, second_input: Tensor, proposals: Tensor | None = None) -> NetworkOutputs:
        """Run the whole network.

        Args:
            rgb: (B, 3, H, W) in 0..255.
            second_input: (B, C, h, w) depth in meters, 0 where invalid, or the auxiliary modality.
            proposals: (N, 4) normalized xyxy boxes for the first image, for a network that takes them.
        """

    def decode_boxes(self, outputs: DetectionOutputs) -> BoxCandidates:
        """Return the first image's scored boxes. A detector must override it."""
        raise NotImplementedError

    def decode_instances(self, outputs: InstanceOutputs, boxes: SelectedBoxes) -> Tensor:
        """Return the (N, h, w) mask logits of the first image's `boxes`. A network with that head must override it."""
        raise NotImplementedError

    def get_classifiers(self) -> dict[Task, list[nn.Module]]:
        """Return, by task, the layers whose weights belong to specific classes."""
        return {}

    def get_saved_state(self) -> dict[str, Tensor]:
        """Return the tensors that model.safetensors stores."""
        return self.state_dict()

    def prepare_for_inference(self) -> None:
        """Simplify the network in place after its weights are loaded. It may no longer be trainable."""

    def prepare_for_export(self) -> None:
        """Replace modules in place by placeholders, which `Architecture.open_pretrained_layers` expands."""

    def get_state_keys(self, modules: Iterable[nn.Module]) -> set[str]:
        """Return the keys of this network's state dict that belong to the submodules `modules`."""
        modules = set(modules)
        return {
            key
            for path, module in self.named_modules(remove_duplicate=False)
            if module in modules
            for key in module.state_dict(prefix=f"{path}.")
        }

    def get_cache_key(self, module: nn.Module) -> str:
        """Return the digest that identifies the outputs of `module` in `feature_cache`, or "" without a cache."""
        if self.feature_cache is not None and module not in self._weight_digests:
            self._weight_digests[module] = compute_weights_digest(module)
        return self._weight_digests.get(module, "")

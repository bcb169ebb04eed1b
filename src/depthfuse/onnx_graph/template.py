"""The graph template: a model's traced graph without its weights, which the model's directory stores as GRAPH_FILE.

It is an ONNX model. Each weight is a graph input whose `doc_string` is its key in the state dict of an
`InferenceModule`. Tensors that neither model.safetensors nor the backbone has, such as the int8 calibration, are
initializers under their keys. The model's `doc_string` is a `TemplateHeader`.
"""

import gzip
import hashlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load

from depthfuse.config.architecture import Architecture
from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import SavedModel
from depthfuse.io.files import read_bytes, write_atomically
from depthfuse.onnx_graph.source_digest import compute_source_digest

# Increment it if prediction could misinterpret an earlier template: its layout, its inputs or its outputs.
TEMPLATE_FORMAT = 1

# A downloaded template is untrusted. A real one has about a tenth of these sizes, or less.
_MAX_TEMPLATE_BYTES = 2**23  # after decompression
_MAX_MESSAGE_COUNT = 100_000  # of nodes, attributes and tensors


class TemplateError(Exception):
    """A model has no usable template. The message completes a sentence whose subject is the model."""


class _FormatHeader(BaseModel):
    """The key of a header that is checked before the others are parsed."""

    format_version: int = TEMPLATE_FORMAT


class TemplateHeader(_FormatHeader):
    """What a template was traced from."""

    model_digest: str  # of `compute_model_digest`
    grid: Grid | None  # None if the graph supports any grid
    root_modules: list[str]
    source_digest: str  # of `root_modules`
    state_keys: list[str]  # the names of the initializers that are entries of the state dict

    @property
    def is_source_current(self) -> bool:
        """Whether the installed source code is the one that was traced."""
        return self.source_digest == compute_source_digest(self.root_modules)


class GraphTemplate(NamedTuple):
    """A template and its parsed header."""

    proto: onnx.ModelProto
    header: TemplateHeader

    @classmethod
    def parse(cls, content: bytes) -> Self:
        """Parse the serialized model `content`. Raise TemplateError if it is invalid or has another format."""
        try:
            proto = onnx.load_from_string(content)
            format_version = _FormatHeader.model_validate_json(proto.doc_string).format_version
            if format_version != TEMPLATE_FORMAT:
                raise TemplateError(f"has a graph of format {format_version}, and this release reads {TEMPLATE_FORMAT}")
            header = TemplateHeader.model_validate_json(proto.doc_string)
        except DecodeError, ValidationError:
            raise TemplateError("has a corrupted graph") from None
        for index, message in enumerate(iterate_messages(proto)):
            if index >= _MAX_MESSAGE_COUNT:
                raise TemplateError(f"has a graph with more than {_MAX_MESSAGE_COUNT} elements")
            if isinstance(message, onnx.TensorProto) and onnx.external_data_helper.uses_external_data(message):
                raise TemplateError("has a graph that refers to other files")
        return cls(proto, header)

    def write(self, path: Path) -> None:
        """Write the template atomically. Equal templates give equal files."""
        with write_atomically(path, fsync=True) as partial_path:
            partial_path.write_bytes(gzip.compress(self.proto.SerializeToString(deterministic=True), mtime=0))


def read_template(model: SavedModel, grid: Grid | None) -> GraphTemplate:
    """Return the template in the directory of `model`. Raise TemplateError unless it fits `model` and `grid`."""
    if not model.template_path.is_file():
        raise TemplateError(f"has no {model.template_path.name}")
    try:
        with gzip.open(model.template_path) as file:
            content = file.read(_MAX_TEMPLATE_BYTES + 1)  # the checksum is verified at the end of the stream
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise TemplateError("has a corrupted graph") from None
    if len(content) > _MAX_TEMPLATE_BYTES:
        raise TemplateError(f"has a graph of more than {_MAX_TEMPLATE_BYTES // 2**20} MiB")
    template = GraphTemplate.parse(content)
    if template.header.model_digest != compute_model_digest(model):
        raise TemplateError("has a graph that was traced for other weights or another architecture")
    if template.header.grid != grid:
        raise TemplateError("has no graph for this input size or aspect ratio")
    return template


def read_saved_state(model: SavedModel) -> dict[str, NDArray]:
    """Return the tensors in the safetensors file of `model`, by their keys in an `InferenceModule`."""
    try:
        return {f"network.{key}": value for key, value in load(read_bytes(model.weights_path)).items()}
    except SafetensorError, KeyError:  # the latter for a dtype that NumPy lacks
        raise model.create_weights_error() from None


def compute_model_digest(model: SavedModel) -> str:
    """Return a digest of the weights of `model`, its backbone and its architecture."""
    digest = hashlib.sha256(f"{model.config.backbone_sha256} {describe_structure(model.config.architecture)}".encode())
    digest.update(read_bytes(model.weights_path))
    return digest.hexdigest()[:32]


def describe_structure(architecture: Architecture) -> str:
    """Return `architecture` as JSON without the names of its classes, on which a graph does not depend."""
    classes = {
        "mask_classes": len(architecture.mask_classes),
        "box_classes": len(architecture.box_classes),
        "box_only_classes": architecture.is_box_only,
    }
    return json.dumps(architecture.model_dump(mode="json") | classes, sort_keys=True)


def iterate_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and the messages in it, at any depth, except for the types of values."""
    yield message
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE and not isinstance(value, onnx.TypeProto):
            for child in value if field.is_repeated else [value]:
                yield from iterate_messages(child)

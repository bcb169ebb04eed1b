"""Finds saved models: bundled, in a directory, exported, or on the Hugging Face hub."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from depthfuse.config.depth_input import ExternalEstimate
from depthfuse.config.input_grid import Grid
from depthfuse.config.model_config import FORMAT_VERSION, METADATA_KEY, ModelConfig
from depthfuse.errors import DepthfuseError
from depthfuse.io.files import PathLike, read_bytes, read_json, write_atomically
from depthfuse.io.hub import CONFIG_FILE, HUB_PREFIX, WEIGHTS_FILE, add_prefix_hint, download_model_files
from depthfuse.io.output_lock import UNFINISHED_DIRECTORY

BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
ESTIMATOR_DIRECTORY = "estimator"  # in a run directory: the copy of the model that estimates its depth input
EXPORT_FILE = "model.onnx"
GRAPH_FILE = "graph.onnx.gz"  # the graph template, with which a model predicts without PyTorch


@dataclass(frozen=True)
class _FormatHeader:
    """The key of config.json that is checked before the others are parsed."""

    format_version: int


@dataclass(frozen=True)
class SavedModel:
    """A model's configuration and the location of its files."""

    directory: Path
    config: ModelConfig
    export_path: Path | None = None  # set if the model is only an exported ONNX file

    @property
    def name(self) -> str:
        """A name that `find_model` resolves to this model from any working directory."""
        if self.directory.parent == BUNDLED_DIRECTORY:
            return self.directory.name
        return str((self.export_path or self.directory).absolute())

    @property
    def weights_path(self) -> Path:
        """The safetensors file. Raises DepthfuseError for an exported model, which has none."""
        if self.export_path:
            raise DepthfuseError(
                f"{self.export_path} is an exported graph, which has no separate weights. Give its run directory."
            )
        return self.directory / WEIGHTS_FILE

    @property
    def template_path(self) -> Path:
        """The file of the graph template, which may not exist."""
        return self.weights_path.with_name(GRAPH_FILE)

    @property
    def fixed_grid(self) -> Grid | None:
        """The grid that the model's graph is traced for by default, or None if one graph supports any grid."""
        return self.config.grid if self.config.architecture.fixed_grid else None

    def create_weights_error(self) -> DepthfuseError:
        """Return the error for a safetensors file that lacks the tensors that the config describes."""
        return DepthfuseError(f"{self.weights_path} is truncated, or does not match config.json. Copy the model again.")

    def update_config(self, **fields: Any) -> Self:
        """Return a copy in which `fields` of the config are replaced. Nothing is written."""
        return replace(self, config=self.config.model_copy(update=fields))

    def write_config(self) -> None:
        """Write config.json atomically."""
        with write_atomically(self.directory / CONFIG_FILE, fsync=True) as path:
            path.write_text(self.config.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def copy_files(self, destination: Path) -> None:
        """Copy the config, the weights and the graph template, or the exported file, into `destination`."""
        destination.mkdir(exist_ok=True)
        sources = {CONFIG_FILE: self.directory / CONFIG_FILE, WEIGHTS_FILE: self.directory / WEIGHTS_FILE}
        if self.export_path:
            sources = {EXPORT_FILE: self.export_path}
        elif self.template_path.is_file():
            sources[GRAPH_FILE] = self.template_path
        for name, source in sources.items():
            with write_atomically(destination / name, fsync=True) as path:
                shutil.copyfile(source, path)


def get_bundled_names() -> list[str]:
    """Return the names of the models in the package, sorted."""
    return sorted(path.parent.name for path in BUNDLED_DIRECTORY.glob(f"*/{CONFIG_FILE}"))


def find_model(name: PathLike) -> SavedModel:
    """Resolve `name` as hf:OWNER/NAME, else a bundled name, else a directory or an exported file. A Path is a path."""
    if isinstance(name, str) and name.startswith(HUB_PREFIX):
        return _download_model(name)
    if Path(name).suffix.lower() == ".onnx" and not Path(name).is_dir():
        return _read_exported_model(Path(name))
    bundled_names = get_bundled_names()
    fix = f"Give a directory that `depthfuse train` wrote, or a bundled model: {', '.join(bundled_names)}."
    if name in bundled_names:
        return _read_model_directory(BUNDLED_DIRECTORY / name, fix)
    return _read_model_directory(Path(name), add_prefix_hint(fix, name))


def read_model_copy(directory: Path) -> SavedModel:
    """Return the model that `SavedModel.copy_files` wrote to `directory`."""
    return find_model(next(directory.glob(EXPORT_FILE), directory))


def _download_model(reference: str) -> SavedModel:
    """Return the model in the hub repository `reference`, after downloading it and its estimator if necessary."""
    fix = "Check the name and the connection. The repository must hold the contents of a run's directory `model`."
    model = _read_model_directory(download_model_files(reference, "The model", fix, optional_name=GRAPH_FILE), fix)
    if model.config.architecture.depth_input == ExternalEstimate("model"):
        download_model_files(reference, "The estimator of", fix, ESTIMATOR_DIRECTORY, optional_name=GRAPH_FILE)
    return model


def _read_model_directory(directory: Path, fix: str) -> SavedModel:
    """Return the model in `directory`. If there is none, raise DepthfuseError with the advice `fix`."""
    if not directory.is_dir():
        raise DepthfuseError(f"{directory} is not a model: there is no such directory. {fix}")
    for file_name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (directory / file_name).is_file():
            if (directory / UNFINISHED_DIRECTORY).exists():
                fix = "Finish its run with `depthfuse train --resume`."
            raise DepthfuseError(f"{directory} is not a model: it has no {file_name}. {fix}")
    _require_supported_format(read_json(directory / CONFIG_FILE, _FormatHeader, fix), directory)
    return SavedModel(directory, read_json(directory / CONFIG_FILE, ModelConfig, fix))


def _read_exported_model(path: Path) -> SavedModel:
    """Return the model whose config is in the metadata of the ONNX file at `path`."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        metadata = {entry.key: entry.value for entry in onnx.load_from_string(read_bytes(path)).metadata_props}
        _require_supported_format(TypeAdapter(_FormatHeader).validate_json(metadata[METADATA_KEY]), path)
        return SavedModel(path.parent, ModelConfig.model_validate_json(metadata[METADATA_KEY]), path)
    except DecodeError, KeyError, ValidationError:
        raise DepthfuseError(
            f"{path} is truncated, or was not written by `depthfuse export`. Export it again."
        ) from None


def _require_supported_format(header: _FormatHeader, path: Path) -> None:
    if header.format_version > FORMAT_VERSION:
        raise DepthfuseError(
            f"{path} has format version {header.format_version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade depthfuse."
        )

"""`trace`: stores graph templates in the directories of saved models."""

from collections.abc import Sequence

from depthfuse.config.model_store import SavedModel, find_model, get_bundled_names
from depthfuse.config.shareable_model import SHAREABLE_DIRECTORY
from depthfuse.errors import DepthfuseError
from depthfuse.io.hub import CONFIG_FILE
from depthfuse.onnx_graph.template_store import store_templates


def trace_models(names: Sequence[str], includes_bundled: bool) -> dict[str, list[str]]:
    """Write each template that is missing or stale, also in a run's shareable model. Return their paths as `files`."""
    models = [model for name in names for model in _find_traceable_models(name)]
    if includes_bundled:
        models += map(find_model, get_bundled_names())
    if not models:
        raise DepthfuseError("No model is given. Give the directory of a model or of a run.")
    return {"files": [str(path) for model in models for path in store_templates(model)]}


def _find_traceable_models(name: str) -> list[SavedModel]:
    """Return the model `name`, and its shareable copy if it has one."""
    model = find_model(name)
    if model.export_path:
        raise DepthfuseError(f"{name} is an exported file, which holds its graph already. Predict from it.")
    if blocker := model.config.architecture.export_blocker:
        raise DepthfuseError(f"{name} cannot be traced: ONNX has no {blocker}. It predicts only with PyTorch.")
    shareable_directory = model.directory / SHAREABLE_DIRECTORY
    if (shareable_directory / CONFIG_FILE).is_file():
        return [model, find_model(shareable_directory)]
    return [model]

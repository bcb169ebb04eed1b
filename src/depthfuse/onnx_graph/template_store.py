"""Selects the template of a model: the one in its directory, or else a new trace."""

from functools import partial
from pathlib import Path

from depthfuse.config.input_grid import Grid
from depthfuse.config.model_store import ESTIMATOR_DIRECTORY, SavedModel, read_model_copy
from depthfuse.errors import DepthfuseError
from depthfuse.extras import TRAIN_EXTRA_FIX, has_train_extra, require_train_extra
from depthfuse.onnx_graph.cache import TRACE_CACHE, format_stem, get_cached_file
from depthfuse.onnx_graph.template import GraphTemplate, TemplateError, read_saved_state, read_template
from depthfuse.progress import log


def load_template(model: SavedModel, grid: Grid | None) -> GraphTemplate:
    """Return a template for `model`. Without `grid`, it supports any grid.

    A stored template from other source code is traced again if PyTorch is installed. Otherwise it is used, and
    computes what its own release computed, as an exported file does.
    """
    try:
        template = read_template(model, grid)
    except TemplateError as error:
        read_saved_state(model)  # truncated weights are the more specific error
        if has_train_extra():
            return _trace_template(model, grid)
        alternative = "run `depthfuse trace` on the model" if grid == model.fixed_grid else "export the model"
        raise DepthfuseError(
            f"{model.directory} {error}, and tracing one requires PyTorch. {TRAIN_EXTRA_FIX} Alternatively, "
            f"{alternative} on a machine that has that extra, and copy the result."
        ) from None
    if template.header.is_source_current:
        return template
    if has_train_extra():
        return _trace_template(model, grid)
    log.warning(
        "%s has a graph from another version of depthfuse, and gives its results. `depthfuse trace` updates it.",
        model.directory,
    )
    return template


def has_current_template(model: SavedModel) -> bool:
    """Return whether the directory of `model` has the template that the installed source code would trace."""
    try:
        return read_template(model, model.fixed_grid).header.is_source_current
    except TemplateError:
        return False


def store_templates(model: SavedModel) -> list[Path]:
    """Write the templates of `model` and of its estimator that are missing or stale, and return their paths.

    An exported file needs no template, and a model that ONNX cannot express has none.
    """
    if model.export_path or model.config.architecture.export_blocker:
        return []
    paths = []
    if (model.directory / ESTIMATOR_DIRECTORY).is_dir():
        paths += store_templates(read_model_copy(model.directory / ESTIMATOR_DIRECTORY))
    if not has_current_template(model):
        _trace_template(model, model.fixed_grid).write(model.template_path)
        paths.append(model.template_path)
    return paths


def _trace_template(model: SavedModel, grid: Grid | None) -> GraphTemplate:
    """Return the template that the installed source code traces, from the cache if possible."""
    require_train_extra("Tracing a graph")
    stem = format_stem(model, grid, "template")
    return GraphTemplate.parse(get_cached_file(TRACE_CACHE, stem, partial(_write_trace, model, grid)).read_bytes())


def _write_trace(model: SavedModel, grid: Grid | None, path: Path) -> None:
    from depthfuse.onnx_graph.template_builder import build_template

    path.write_bytes(build_template(model, grid).SerializeToString())

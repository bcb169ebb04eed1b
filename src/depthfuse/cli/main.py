"""The commands. Their options are declared in `depthfuse.options`."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import depthfuse
from depthfuse.cli import output
from depthfuse.cli.options import Arguments, JsonFlag, derive_parameters
from depthfuse.cli.process import guard_standard_streams, import_without_collection, interrupt_on_termination
from depthfuse.options import commands, training_commands
from depthfuse.options.flag_translation import keep_flags
from depthfuse.progress import escape_control_characters

_INVALID_INPUT_EXIT_CODE = 2

app = typer.Typer(help=depthfuse.__doc__, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(depthfuse.__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Declare the options that precede the command's name."""


@app.command("demo")
@derive_parameters(commands.DemoOptions)
def run_demo(arguments: Arguments, as_json: bool) -> None:
    """Find the mask, the distance and the 3D box of a motorcycle in a sample image with depth."""
    from depthfuse.inference import demo

    report = demo.run_demo(**arguments)
    printer = output.PredictionPrinter(as_json)
    printer.add_result(*report["results"])
    printer.print_summary(report)


@app.command("predict")
@derive_parameters(commands.PredictFilesOptions)
def run_predict(arguments: Arguments, as_json: bool) -> None:
    """Write the overlay, mask, depth and objects of an image, a directory, a video or a webcam."""
    printer = output.PredictionPrinter(as_json)
    with interrupt_on_termination():
        import_without_collection("depthfuse.inference.pipeline")
        report = depthfuse.predict_files(**arguments, on_result=printer.add_result)
        printer.print_summary(report)
    if report["errors"]:
        raise typer.Exit(_INVALID_INPUT_EXIT_CODE)


@app.command("extract")
@derive_parameters(commands.ExtractOptions)
def run_extract(arguments: Arguments, as_json: bool) -> None:
    """Write the frames of a recording, a video or a directory as a dataset to annotate."""
    with interrupt_on_termination():
        report = depthfuse.extract(**arguments)
    output.print_report(report, as_json, output.print_extraction)
    if report["errors"]:
        raise typer.Exit(_INVALID_INPUT_EXIT_CODE)


@app.command("label")
@derive_parameters(commands.LabelOptions)
def run_label(arguments: Arguments, as_json: bool) -> None:
    """Write a dataset in which boxes have masks, and unlabeled frames have a model's proposals."""
    output.print_report(depthfuse.label(**arguments), as_json, output.print_labeling)


@app.command("check")
@derive_parameters(commands.CheckOptions)
def run_check(arguments: Arguments, as_json: bool) -> None:
    """Report a dataset's contents and problems. The exit code is 2 if it has errors."""
    report = depthfuse.check(**arguments)
    output.print_report(report, as_json, output.print_dataset_check)
    if not report["ok"]:
        raise typer.Exit(_INVALID_INPUT_EXIT_CODE)


@app.command("train")
@derive_parameters(training_commands.TrainOptions)
def run_train(arguments: Arguments, as_json: bool) -> None:
    """Train a model for every task that the dataset has annotations for. Supports torchrun and srun."""
    _print_on_rank_zero(depthfuse.train(**arguments), as_json, output.print_training)


@app.command("compare")
@derive_parameters(training_commands.CompareOptions)
def run_compare(arguments: Arguments, as_json: bool) -> None:
    """Measure whether depth helps, by training without depth, with estimated depth and with measured depth."""
    _print_on_rank_zero(depthfuse.compare(**arguments), as_json, output.print_comparison)


def _print_on_rank_zero(report: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    from depthfuse.training import distributed

    if distributed.is_rank_zero():
        output.print_report(report, as_json, print_text)


@app.command("eval")
@derive_parameters(commands.EvaluateOptions)
def run_eval(arguments: Arguments, as_json: bool) -> None:
    """Evaluate a model on annotated frames, and write a report."""
    scores = depthfuse.evaluate(**arguments, page=os.access(".", os.W_OK))
    output.print_report(scores, as_json, output.print_evaluation)


@app.command("export")
@derive_parameters(commands.ExportOptions)
def run_export(arguments: Arguments, as_json: bool) -> None:
    """Write a model as one ONNX file that includes preprocessing and postprocessing."""
    output.print_report(depthfuse.export(**arguments), as_json, output.print_export)


@app.command("trace")
def run_trace(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="The directories of the models or runs.")
    ] = None,
    bundled: Annotated[bool, typer.Option("--bundled", help="Also trace the models in the package.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Store a model's graph in its directory, so that it predicts without PyTorch. `train` does so itself."""
    from depthfuse.onnx_graph.trace_command import trace_models

    output.print_report(trace_models(models or [], bundled), as_json, output.print_tracing)


@app.command("submission")
@derive_parameters(commands.SubmissionOptions)
def run_submission(arguments: Arguments, as_json: bool) -> None:
    """Write the ZIP file of masks for the Cityscapes benchmark. Nothing is uploaded."""
    output.print_report(depthfuse.write_submission(**arguments), as_json, output.print_submission)


@app.command("recipes")
def run_recipes(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The recipe whose settings to print.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the recipes, or one recipe's settings."""
    from depthfuse.config.recipe_loader import load_recipe, read_recipe_definitions

    definitions = read_recipe_definitions()
    names = [name] if name else list(definitions)
    recipes = [load_recipe(recipe_name, definitions=definitions).model_dump() for recipe_name in names]
    output.print_report(recipes, as_json, output.print_recipes)


def _skip_final_collection() -> None:
    """Skip garbage collection at exit. PyTorch's Triton needs it, and otherwise prints a list of leaked objects."""
    if "triton" not in sys.modules:
        gc.freeze()


def _run_app() -> None:
    try:
        with keep_flags():
            app(prog_name="depthfuse")
    finally:
        sys.stdout.flush()  # a full disk is reported here, and not during the interpreter's shutdown


def main() -> None:
    """Run the command line, and report invalid input as a message instead of a traceback."""
    # By default, garbage collection takes a tenth of a short command's time, and more while PyTorch is imported.
    atexit.register(_skip_final_collection)
    gc.set_threshold(50_000)
    # pydantic would read the metadata of every installed package to find plugins, which the command does not use.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    guard_standard_streams()
    try:
        _run_app()
    except depthfuse.DepthfuseError as error:
        print(f"Error: {escape_control_characters(str(error))}", file=sys.stderr)
        sys.exit(_INVALID_INPUT_EXIT_CODE)
    except OSError as error:
        message = escape_control_characters(str(error))
        print(f"Error: {message}. Check the path, its permissions and the free disk space.", file=sys.stderr)
        sys.exit(_INVALID_INPUT_EXIT_CODE)

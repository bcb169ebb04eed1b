"""Derives a command's Typer parameters from the dataclass that declares its options."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from depthfuse.errors import DepthfuseError
from depthfuse.options.option import Declaration, get_declarations

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout, and nothing else.")]

Arguments = dict[str, Any]  # the keyword arguments of an API function


def derive_parameters(options_type: type) -> Callable[[Callable[[Arguments, bool], None]], Callable[..., None]]:
    """Decorate `command(arguments, as_json)` so that Typer sees one parameter per field of `options_type`."""

    def decorate(command: Callable[[Arguments, bool], None]) -> Callable[..., None]:
        def run_command(context: typer.Context, as_json: bool, **values: Any) -> None:
            # Defaults are not passed on, because `--resume` must know which options were given.
            given_names = [name for name in values if _is_given(context, name)]
            command({name: _convert_value(name, values[name]) for name in given_names}, as_json)

        declarations = get_declarations(options_type)
        parameters = [_create_parameter(declaration) for declaration in declarations if declaration.option.cli_type]
        parameters.append(
            inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=JsonFlag)
        )
        parameters.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
        run_command.__doc__ = command.__doc__
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def _create_parameter(declaration: Declaration) -> inspect.Parameter:
    """Return the keyword parameter that Typer turns into the argument or the flag of `declaration`."""
    option = declaration.option
    if option.is_positional:
        typer_info = typer.Argument(metavar=option.metavar, help=option.help)
    else:
        typer_info = typer.Option(declaration.flag, metavar=option.metavar, help=option.help)
    return inspect.Parameter(
        declaration.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=declaration.default,
        annotation=Annotated[option.cli_type, typer_info],
    )


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _convert_value(name: str, value: Any) -> Any:
    """Convert the options whose command-line form differs from their Python form."""
    if name == "settings":
        return dict(map(_parse_setting, value))
    if name == "conf":
        try:
            return float(value)
        except ValueError:
            return value  # "auto", or a value that the API rejects
    return value


def _parse_setting(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise DepthfuseError(f"--set {text} has no value. Write it as KEY=VALUE.")
    return key.strip(), value.strip()

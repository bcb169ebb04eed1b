"""Turns a dataclass of options into the signature, the docstring and the error handling of an API function."""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, Concatenate

from depthfuse.arguments import ArgumentParser
from depthfuse.options.flag_translation import call_with_parameter_names, is_command_line
from depthfuse.options.option import get_declarations


def expand_options[**P, Options, R](
    options_type: Callable[P, Options],
) -> Callable[[Callable[[Options], R]], Callable[P, R]]:
    """Decorate `function(options)` so that callers pass the fields of `options_type` as its arguments."""

    def decorate(function: Callable[[Options], R]) -> Callable[P, R]:
        @wraps(function)
        def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = _parse_arguments(function, options_type, args, kwargs)
            return call_with_parameter_names(function, options_type, arguments)

        _set_signature_and_docstring(call_function, options_type)
        return call_function

    return decorate


def expand_method_options[**P, Instance, Options, R](
    options_type: Callable[P, Options],
) -> Callable[[Callable[[Instance, Options], R]], Callable[Concatenate[Instance, P], R]]:
    """Decorate `method(self, options)` as `expand_options` decorates a function."""

    def decorate(method: Callable[[Instance, Options], R]) -> Callable[Concatenate[Instance, P], R]:
        @wraps(method)
        def call_method(self: Instance, /, *args: P.args, **kwargs: P.kwargs) -> R:
            arguments = _parse_arguments(method, options_type, args, kwargs)
            return call_with_parameter_names(partial(method, self), options_type, arguments)

        self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        _set_signature_and_docstring(call_method, options_type, self_parameter)
        return call_method

    return decorate


def _parse_arguments(function: Callable, options_type: Any, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the validated arguments of `function` as keyword arguments of `options_type`."""
    arguments = _get_parser(function.__qualname__, options_type, is_command_line()).parse_arguments(args, kwargs)
    if hasattr(options_type, "given_names"):
        arguments["given_names"] = frozenset(name for name, value in arguments.items() if value is not None)
    return arguments


@cache
def _get_parser(function_name: str, options_type: Any, uses_flags: bool) -> ArgumentParser:
    labels = {}
    if uses_flags:
        declarations = get_declarations(options_type)
        labels = {item.name: item.flag for item in declarations if not item.option.is_positional}
    return ArgumentParser(function_name, inspect.Signature(_get_parameters(options_type)), labels)


def _get_parameters(options_type: Any) -> list[inspect.Parameter]:
    parameters = []
    for name, field_type, _, default, is_keyword_only in get_declarations(options_type):
        kind = inspect.Parameter.KEYWORD_ONLY if is_keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(name, kind, default=default, annotation=field_type))
    return parameters


def _set_signature_and_docstring(wrapper: Any, options_type: Any, *leading_parameters: inspect.Parameter) -> None:
    """Give `wrapper` one parameter per field of `options_type`, and document each under "Args"."""
    lines = [inspect.cleandoc(wrapper.__doc__ or ""), "", "Args:"]
    for name, _, option, *_ in get_declarations(options_type):
        lines.append(f"    {name}: {option.help} {option.python_help}".rstrip())
    wrapper.__signature__ = inspect.Signature([*leading_parameters, *_get_parameters(options_type)])
    wrapper.__doc__ = "\n".join(lines)

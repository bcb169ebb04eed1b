"""Renders the flags in messages as Python parameters: `--depth-unit mm` becomes `depth_unit="mm"`.

Messages are written with flags. An API function translates those that it raises, logs and returns, unless the command
line called it.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from threading import Event
from typing import Any, Literal, Union, get_args, get_origin

from depthfuse.errors import DepthfuseError
from depthfuse.options import commands, training_commands
from depthfuse.options.option import Declaration, get_declarations
from depthfuse.progress import log

_MESSAGE_KEYS = ("errors", "error", "problems", "problem", "fix", "summary", "verdict")  # of the returned reports

_FLAG = r"(?<![^\s(`])(?P<backtick>`)?(?P<flag>--[a-z]+(?:-[a-z]+)*)(?![\w/\\-]|\.\w)"
_SHELL_COMMAND = r"`[a-z][\w-]* [^`\n]*`"
_QUOTED_TEXT = r"""(?<!\w)'[^'\n]*'(?!\w)|(?<!\w)"[^"\n]*"(?!\w)"""
_WORD = r"[^\s`]*[^\s`.,:;)]"  # without the punctuation that follows it
_NUMBER = r"-?(\d+\.?\d*(e[+-]?\d+)?|inf|nan)"

_command_line_event = Event()  # not a context variable, which worker threads would not inherit


@contextmanager
def keep_flags() -> Iterator[None]:
    """Disable the translation within the block."""
    _command_line_event.set()
    try:
        yield
    finally:
        _command_line_event.clear()


def is_command_line() -> bool:
    """Return whether messages keep their flags."""
    return _command_line_event.is_set()


@contextmanager
def translate_flags(
    options_type: Any = commands.PredictOptions, arguments: Mapping[str, Any] | None = None
) -> Iterator[FlagTranslator]:
    """Translate the flags in the error and in the log messages of the block."""
    translator = FlagTranslator(options_type, arguments or {})
    log.addFilter(translator)
    try:
        yield translator
    except DepthfuseError as error:
        error._rewrite_message(translator.translate_text)
        raise
    finally:
        log.removeFilter(translator)


def call_with_parameter_names[R](function: Callable[[Any], R], options_type: Any, arguments: Mapping[str, Any]) -> R:
    """Call `function` with its options, and translate the flags in its error, its log messages and its report."""
    if is_command_line():
        return function(options_type(**arguments))
    with translate_flags(options_type, arguments) as translator:
        result = function(options_type(**arguments))
    return translator.translate_report(result) if isinstance(result, dict) else result


class FlagTranslator:
    """Translates the messages of one call. Its `arguments` identify the values and paths that the caller passed."""

    def __init__(self, options_type: type, arguments: Mapping[str, Any]) -> None:
        self._options_type = options_type
        self._arguments = arguments

    def filter(self, record: logging.LogRecord) -> bool:
        """Translate a log record in place, as a filter of `logging`."""
        message = record.getMessage()
        if "--" in message:
            record.msg = self.translate_text(message)
            record.args = ()
        return True

    def translate_report(self, value: Any) -> Any:
        """Return a report, or a part of one, with the entries that hold messages translated."""
        if isinstance(value, dict):
            return {key: self.translate_report(item) if key in _MESSAGE_KEYS else item for key, item in value.items()}
        if isinstance(value, list):
            return [self.translate_report(item) for item in value]
        return self.translate_text(value) if isinstance(value, str) else value

    def translate_text(self, text: str) -> str:
        """Return `text` with each flag translated, except in quotes, shell commands and the caller's arguments."""
        if "--" not in text:
            return text
        declarations = _get_declarations_by_flag(self._options_type)
        arguments = [argument for name in self._arguments for argument in self._get_argument_texts(name)]
        verbatim = [re.escape(argument) for argument in arguments if "--" in argument and argument not in declarations]
        pattern = re.compile("|".join([*verbatim, _SHELL_COMMAND, _QUOTED_TEXT, _FLAG]))
        parts = []
        position = 0
        while match := pattern.search(text, position):
            parts.append(text[position : match.start()])
            position = match.end()
            if match["flag"] not in declarations:
                parts.append(match[0])
                continue
            parameter, value_length = self._format_parameter(declarations[match["flag"]], text[position:])
            position += value_length
            if match["backtick"] or parameter.isidentifier():
                parameter = f"`{parameter}" if match["backtick"] else f"`{parameter}`"
            parts.append(parameter)
        return "".join(parts) + text[position:]

    def _format_parameter(self, declaration: Declaration, remainder: str) -> tuple[str, int]:
        """Return the Python form of a flag, and the length of its value at the start of `remainder`, if any."""
        name = declaration.name
        if declaration.type is bool:
            return f"{name}=True", 0
        if name == "settings":
            return self._format_setting(remainder)
        choices = _get_choices(declaration.type)
        arguments = [*self._get_argument_texts(name), *choices]
        patterns = [re.escape(argument) for argument in sorted(arguments, key=len, reverse=True) if argument]
        patterns += [declaration.option.value_pattern or _NUMBER, _NUMBER]
        match = re.match(rf"[ =]({'|'.join(patterns)})(?=[.,:;)`]*(\s|$))", remainder)
        if match is None:
            return name, 0
        parameter = f"{name}={_format_value(match[1])}"
        alternative = re.match(r" or (\w+)", remainder[match.end() :])
        if alternative and alternative[1] in choices:  # "none" must not be read as None
            return f'{parameter} or "{alternative[1]}"', match.end() + alternative.end()
        return parameter, match.end()

    def _format_setting(self, remainder: str) -> tuple[str, int]:
        """Return the Python form of `--set`, `--set KEY` or `--set KEY=VALUE`, and the length of what follows it."""
        if match := re.match(rf" (\w+)=(\.\.\.|{_WORD})", remainder):
            return f'settings={{"{match[1]}": {_format_value(match[2])}}}', match.end()
        match = re.match(r" (\w+)", remainder)
        if match and match[1] in self._get_argument_texts("settings"):
            return f'settings["{match[1]}"]', match.end()
        return "settings", 0

    def _get_argument_texts(self, name: str) -> list[str]:
        """Return the strings and paths that the caller passed as `name`. Those of a mapping are its keys."""
        value = self._arguments.get(name)
        items = value if isinstance(value, list | tuple | Mapping) else [value]
        return [str(item) for item in items if isinstance(item, str | os.PathLike)]


@cache
def _get_declarations_by_flag(options_type: type) -> dict[str, Declaration]:
    """Return the options of all functions, since a message may refer to any. Those of `options_type` take priority."""
    other_types = [
        item for name, item in (vars(commands) | vars(training_commands)).items() if name.endswith("Options")
    ]
    other_types.remove(commands.ReadDepthOptions)  # only `read_depth` calls --depth-unit `unit`
    return {item.flag: item for each_type in (*other_types, options_type) for item in get_declarations(each_type)}


def _get_choices(annotation: Any) -> list[str]:
    """Return the values of each `Literal` in `annotation`."""
    if get_origin(annotation) is Union:
        return [choice for member in get_args(annotation) for choice in _get_choices(member)]
    return list(get_args(annotation)) if get_origin(annotation) is Literal else []


def _format_value(text: str) -> str:
    """Return a command-line value as a Python literal."""
    if text in ("true", "false"):
        return text.capitalize()
    return text if text == "..." or re.fullmatch(_NUMBER, text) else f'"{text}"'

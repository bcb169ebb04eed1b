"""Validates the arguments of a public function against its signature, and converts them to the declared types."""

import difflib
import inspect
import math
import numbers
import os
import reprlib
import sys
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial, wraps
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from depthfuse.errors import ArgumentError

_MAX_INTEGER = 2**63 - 1  # of the libraries that receive the values
_MODEL_MODULE = "depthfuse.inference.predictor"
_GRAY_IMAGE_MODES = ("L", "I", "F", "I;16", "I;16B", "I;16L")  # Pillow's modes whose values may be depth


class Converter(NamedTuple):
    """One accepted form of an argument."""

    description: str
    convert: Callable[[Any], Any]  # raises TypeError or ValueError for a value of another form


class _ItemError(TypeError):
    """A list has an invalid item. The argument is its index."""


class ArgumentParser:
    """Binds and converts the arguments of one function. `labels` replaces the parameters' names in messages."""

    def __init__(self, name: str, signature: inspect.Signature, labels: Mapping[str, str] | None = None) -> None:
        parameters = signature.parameters.values()
        self._name = name
        self._labels = labels or {}
        self._converters = {item.name: _create_converters(item.annotation) for item in parameters}
        self._positional_names = [item.name for item in parameters if item.kind is not item.KEYWORD_ONLY]
        self._required_names = [item.name for item in parameters if item.default is item.empty]

    def parse_arguments(self, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments that the caller passed, by name. Raise ArgumentError for an invalid one."""
        if len(args) > len(self._positional_names):
            raise ArgumentError(
                f"{self._name}() takes only {', '.join(self._positional_names)} by position, but received {len(args)} "
                "arguments. Pass the others as keywords."
            )
        arguments = dict(zip(self._positional_names, args, strict=False))
        for name, value in kwargs.items():
            if name not in self._converters:
                raise ArgumentError(f"{self._name}() has no parameter `{name}`. {self._suggest_parameter(name)}")
            if name in arguments:
                raise ArgumentError(f"{self._name}() received `{name}` by position and as a keyword. Omit one.")
            arguments[name] = value
        for name in self._required_names:
            if name not in arguments:
                raise ArgumentError(f"{self._name}() requires `{name}`. Give {_describe(self._converters[name])}.")
        return {name: self._convert_argument(name, value) for name, value in arguments.items()}

    def _convert_argument(self, name: str, value: object) -> object:
        try:
            return _convert_value(self._converters[name], value)
        except TypeError as error:
            label = self._labels.get(name, f"`{name}`")
            text = " ".join(reprlib.repr(value).split())
            reason = f", because of its item at index {error}" if isinstance(error, _ItemError) else ""
            raise ArgumentError(
                f"{label} cannot be {text} ({type(value).__name__}){reason}. Give {_describe(self._converters[name])}."
            ) from None

    def _suggest_parameter(self, unknown_name: str) -> str:
        names = list(self._converters)
        matches = difflib.get_close_matches(unknown_name, names, n=1, cutoff=0.7)
        matches += [name for name in names if name in unknown_name or unknown_name in name]
        return f"Did you mean `{matches[0]}`?" if matches else f"Choose from: {', '.join(names)}."


def validate_arguments[F: Callable](method: F) -> F:
    """Decorate a public method so that its arguments are validated against its annotations."""

    @cache
    def get_parser() -> ArgumentParser:
        _, *parameters = inspect.signature(method).parameters.values()
        return ArgumentParser(method.__qualname__.removesuffix(".__init__"), inspect.Signature(parameters))

    @wraps(method)
    def call_method(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return method(self, **get_parser().parse_arguments(args, kwargs))

    return call_method  # type: ignore[return-value]


def _describe(converters: list[Converter]) -> str:
    *others, last = dict.fromkeys(converter.description for converter in converters)
    return f"{', '.join(others)} or {last}" if others else last


def _convert_value(converters: list[Converter], value: Any) -> Any:
    """Return the result of the first converter that accepts `value`, or raise TypeError."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):  # a scalar of NumPy or PyTorch
        value = value.item()
    error = TypeError()
    for converter in converters:
        try:
            return converter.convert(value)
        except _ItemError as item_error:
            error = item_error
        except TypeError, ValueError, OverflowError:
            continue
    raise error


def _create_converters(annotation: Any) -> list[Converter]:
    """Return one converter for each form that `annotation` accepts."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Union:
        return [converter for member in arguments for converter in _create_converters(member)]
    if origin is Literal:
        return [Converter(f'"{choice}"', partial(_require_equal, choice)) for choice in arguments]
    if origin is tuple and ... in arguments:
        return _ANY_VALUE  # the function validates its length and its items together
    if origin is tuple:
        items = _create_converters(arguments[0])
        description = f"a tuple of {len(arguments)} (each {_describe(items)})"
        return [Converter(description, partial(_convert_tuple, items, len(arguments)))]
    if origin is Iterable:
        items = _create_converters(arguments[0])
        return [Converter(f"a list (each item {_describe(items)})", partial(_convert_list, items))]
    # By name, because the aliases in `options.lazy_types` cannot be evaluated without slow imports.
    name = annotation.__name__
    return _CONVERTERS_BY_NAME.get(name) or [Converter(f"a {name}", partial(_require_instance, annotation))]


def _require_equal(expected: str, value: object) -> str:
    if _require_instance(str, value) != expected:
        raise ValueError
    return expected


def _require_instance(expected_type: Any, value: Any) -> Any:
    if not isinstance(value, expected_type):
        raise TypeError
    return value


def _get_lazy_class(module_name: str, class_name: str) -> Any:
    """Return a class for `isinstance`, or () if its module is not imported, in which case no instance exists."""
    return getattr(sys.modules.get(module_name), class_name, ())


def _require_lazy_instance(module_name: str, class_name: str, value: object) -> object:
    return _require_instance(_get_lazy_class(module_name, class_name), value)


def _require_logger(value: object) -> object:
    # Not isinstance, because the packages lightning and pytorch_lightning each define the base class.
    if isinstance(value, type) or not hasattr(value, "log_metrics"):
        raise TypeError
    return value


def _require_ros_message(field_name: str, value: Any) -> object:
    if not (hasattr(value, "header") and hasattr(value, field_name)):
        raise TypeError
    return value


def _require_callback(value: Any) -> object:
    with suppress(ValueError):  # some built-in functions have no signature
        inspect.signature(value, annotation_format=Format.STRING).bind(None)
    return value


def _require_model(value: object) -> Any:
    return _require_lazy_instance(_MODEL_MODULE, "Model", value)


def _require_path(value: Any) -> object:
    if isinstance(value, _get_lazy_class(_MODEL_MODULE, "Model")):  # it is an os.PathLike, but only valid as a model
        raise TypeError
    encoded_path = os.fsencode(_require_instance(str, os.fspath(value)))
    if not encoded_path or b"\0" in encoded_path:  # an empty path would name the working directory
        raise ValueError
    return value


def _convert_float(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
        raise TypeError
    return value if isinstance(value, int) else float(value)


def _convert_int(value: object) -> int:
    """Return a whole number as an int. OpenCV, for example, reports a video's size and length as floats."""
    number = _convert_float(value)
    if number != int(number) or abs(number) > _MAX_INTEGER:
        raise ValueError
    return int(number)


def _convert_list(item_converters: list[Converter], value: Any) -> list:
    if isinstance(value, str | bytes | bytearray | Mapping):
        raise TypeError
    items = []
    for index, item in enumerate(value):
        try:
            items.append(_convert_value(item_converters, item))
        except TypeError:
            raise _ItemError(index) from None
    return items


def _convert_tuple(item_converters: list[Converter], length: int, value: Any) -> tuple:
    if len(value) != length or isinstance(value, set | frozenset):
        raise ValueError
    return tuple(_convert_list(item_converters, value))


def _convert_mapping(value: object) -> dict[str, Any]:
    items = _require_instance(Mapping, value).items()
    return {_require_instance(str, key): _convert_value(_ANY_VALUE, item) for key, item in items}


def _convert_array(value: Any, min_ndim: int = 1) -> Any:
    """Return an array, a tensor, a Pillow image or nested lists as a numeric NumPy array."""
    import numpy as np

    if isinstance(value, str | bytes | bytearray | bool):
        raise TypeError
    if hasattr(value, "getbands") and value.mode not in _GRAY_IMAGE_MODES:
        value = value.convert("RGB")  # palette indices, CMYK and HSV would be misread as RGB
    elif hasattr(value, "detach"):
        value = value.detach().cpu()
    elif hasattr(value, "filled"):
        value = value.filled(0)  # `asarray` would drop the mask of a masked array
    array = np.asarray(value)
    if array.dtype.kind not in "buif" or array.ndim < min_ndim:
        raise TypeError
    return array


_ANY_VALUE = [Converter("any value", lambda value: value)]
_PATH = Converter("a path", _require_path)
_NUMBER = Converter("a number", _convert_float)
_ARRAY = Converter("a numeric array", _convert_array)
_MAPPING = Converter("a dict", _convert_mapping)
_CONVERTERS_BY_NAME = {
    "NoneType": [Converter("None", partial(_require_instance, NoneType))],
    "bool": [Converter("True or False", partial(_require_instance, bool))],
    "int": [Converter("an integer", _convert_int)],
    "float": [_NUMBER],
    "str": [Converter("a string", partial(_require_instance, str))],
    "Callable": [Converter("a function of one argument", _require_callback)],
    "Mapping": [Converter("a dict with string keys", _convert_mapping)],
    "PathLike": [_PATH],
    "Array": [_ARRAY],
    "NDArray": [_ARRAY._replace(convert=partial(_convert_array, min_ndim=0))],
    "Logger": [Converter("a Lightning logger", _require_logger)],
    "ImageMessage": [
        Converter("a sensor_msgs/Image", partial(_require_ros_message, "encoding")),
        Converter("a sensor_msgs/CompressedImage", partial(_require_ros_message, "format")),
    ],
    "CameraInfoMessage": [Converter("a sensor_msgs/CameraInfo", partial(_require_ros_message, "distortion_model"))],
    "Model": [Converter("a Model", _require_model)],
    "ModelLike": [_PATH, Converter("a Model", lambda value: _require_model(value).name)],
    "CameraLike": [
        Converter("a Camera", partial(_require_lazy_instance, "depthfuse.structures", "Camera")),
        Converter("a Camera", partial(_require_lazy_instance, "depthfuse.io.calibration", "Calibration")),
        _PATH,
        _NUMBER._replace(description="a field of view in degrees"),
        _MAPPING,
        _ARRAY._replace(description="a 3x3 matrix"),
    ],
    "PoseLike": [_PATH, _MAPPING, _ARRAY._replace(description="a 4x4 matrix")],
}

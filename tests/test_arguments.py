"""The public functions reject arguments of a wrong type, and convert equivalent ones."""

import inspect
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.options.commands import PredictFilesOptions, PredictOptions
from depthfuse.options.declaration import expand_options
from depthfuse.options.training_commands import TrainOptions

FUNCTION_NAMES = [name for name in depthfuse.__all__ if name.islower()]

parse_predict = expand_options(PredictOptions)(lambda options: options)
parse_predict_files = expand_options(PredictFilesOptions)(lambda options: options)
parse_train = expand_options(TrainOptions)(lambda options: options)


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
@pytest.mark.parametrize("value", [object(), b"mm", math.nan], ids=["object", "bytes", "nan"])
def test_every_parameter_rejects_a_value_of_no_declared_type(function_name, value):
    function = getattr(depthfuse, function_name)
    parameters = inspect.signature(function).parameters
    required = {name: "missing" for name, parameter in parameters.items() if parameter.default is parameter.empty}
    if "boxes_or_masks" in required:  # these required parameters take no path
        required["boxes_or_masks"] = np.zeros((0, 4))
    if "color" in required:
        required["color"] = SimpleNamespace(header=None, encoding="rgb8")
    for name in parameters:
        with pytest.raises(DepthfuseError, match=f"^`{name}` cannot be"):
            function(**required | {name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("epochs", "3"),
        ("epochs", 2.5),
        ("epochs", True),
        ("epochs", 10**30),
        ("seed", None),
        ("minutes", "5"),
        ("resume", "no"),
        ("out", ""),
        ("out", "a\0b"),
        ("size", (448, 336, 3)),
        ("task", ["segment", 1]),
        ("settings", ["steps=1"]),
        ("camera", True),
        ("depth_source", "sensor"),
    ],
)
def test_a_wrong_value_names_the_parameter(name, value):
    with pytest.raises(DepthfuseError, match=f"^`{name}` cannot be"):
        parse_train("data", **{name: value})


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("epochs", np.int64(3), 3),
        ("epochs", 3.0, 3),
        ("minutes", np.float32(0.5), 0.5),
        ("max_depth", math.inf, math.inf),
        ("resume", np.True_, True),
        ("depth_unit", 0.001, 0.001),
        ("size", np.array([448, 336]), (448, 336)),
        ("task", iter(["segment"]), ["segment"]),
        ("init", (Path("a"), "b"), [Path("a"), "b"]),
        ("settings", {"steps": np.int32(2)}, {"steps": 2}),
        ("camera", {"fx": 500}, {"fx": 500}),
    ],
)
def test_an_equivalent_value_becomes_a_builtin_type(name, value, expected):
    assert repr(getattr(parse_train("data", **{name: value}), name)) == repr(expected)


@pytest.mark.parametrize("error_type", [DepthfuseError, TypeError])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (["a.png"], {"confidence": 0.3}, "no parameter `confidence`. Did you mean `conf`"),
        (["a.png"], {"depth_units": "mm"}, "Did you mean `depth_unit`"),
        (["a.png"], {"verbose": True}, "Choose from: source, depth"),
        ([], {}, "requires `source`"),
        (["a.png"], {"source": "a.png"}, "`source` by position and as a keyword"),
        (["a.png", "b.png", "indoor"], {}, "only source, depth by position"),
    ],
)
def test_a_call_that_does_not_fit_the_signature_is_explained(args, kwargs, message, error_type):
    with pytest.raises(error_type, match=message):
        parse_predict_files(*args, **kwargs)


def test_a_palette_image_becomes_its_colors():
    image = Image.new("P", (1, 1), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    assert parse_predict(image).rgb.tolist() == [[[10, 20, 30]]]


def test_a_16_bit_pillow_image_keeps_its_values():
    assert parse_predict("a.png", Image.new("I;16", (1, 1), 3000)).depth.tolist() == [[3000]]


def test_a_tensor_that_requires_gradients_becomes_an_array():
    import torch

    assert parse_predict("a.png", torch.ones(1, 2, requires_grad=True)).depth.tolist() == [[1, 1]]


def test_masked_depth_is_invalid():
    assert parse_predict("a.png", np.ma.masked_greater([[1.0, 9.0]], 5)).depth.tolist() == [[1, 0]]


def test_a_list_of_paths_is_not_an_image():
    with pytest.raises(DepthfuseError, match=r"^`rgb` cannot be"):
        parse_predict(["a.png", "b.png"])


def test_a_callback_must_take_one_argument():
    with pytest.raises(DepthfuseError, match="a function of one argument"):
        parse_predict_files("a.png", on_result=lambda: None)


def test_the_thread_count_is_limited():
    with pytest.raises(DepthfuseError, match="threads=4097 is out of range"):
        parse_train("data", threads=4097)


def test_given_names_include_default_values_but_not_none():
    assert parse_train("data", seed=0, epochs=None).given_names == {"data", "seed"}


def test_the_command_passes_only_the_given_options(run_command, monkeypatch):
    received = {}

    def record_arguments(**arguments):
        received.update(arguments)
        raise DepthfuseError

    monkeypatch.setitem(vars(depthfuse), "train", record_arguments)
    run_command("train", "data", "--seed", 0)
    assert received.keys() == {"data", "seed"}

"""Messages name parameters in Python, and flags on the command line."""

import pickle

import pytest

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.errors import DepthUnitError
from depthfuse.options.commands import ReadDepthOptions
from depthfuse.options.declaration import expand_options
from depthfuse.options.flag_translation import FlagTranslator
from depthfuse.options.training_commands import TrainOptions
from depthfuse.progress import log

TRANSLATOR = FlagTranslator(TrainOptions, {"data": "my --out data", "recipe": "slow", "settings": {"crop": 512}})


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give --out a new directory.", "Give `out` a new directory."),
        ("Give --depth a file, or --depth-unit mm.", 'Give `depth` a file, or depth_unit="mm".'),
        ("Try `--depth-unit 1/256px` or `--size`.", 'Try `depth_unit="1/256px"` or `size`.'),
        ("Use --depth-source auto or none.", 'Use depth_source="auto" or "none".'),
        ("--min-depth -0.5 is invalid.", "min_depth=-0.5 is invalid."),
        ("--recipe slow is unknown.", 'recipe="slow" is unknown.'),
        ("--minutes ran out. Add --resume.", "`minutes` ran out. Add resume=True."),
        ("Pass --set pretrained=false.", 'Pass settings={"pretrained": False}.'),
        ("--set crop is invalid.", 'settings["crop"] is invalid.'),
        ("--set is invalid.", "`settings` is invalid."),
    ],
)
def test_flags_become_parameters(message, expected):
    assert TRANSLATOR.translate_text(message) == expected


@pytest.mark.parametrize(
    "message",
    [
        "my --out data/0.png is empty.",
        "a--out, runs/--out, --out.png and --out/0.png exist.",
        "The class 'x --size y' is unknown.",
        "Run `depthfuse train --resume`.",
        "Give srun --ntasks-per-node.",
    ],
)
def test_paths_names_and_shell_commands_are_unchanged(message):
    assert TRANSLATOR.translate_text(message) == message


def test_the_called_function_determines_the_name():
    assert FlagTranslator(ReadDepthOptions, {}).translate_text("Correct --depth-unit.") == "Correct `unit`."


@pytest.fixture
def file_error():
    @expand_options(TrainOptions)
    def raise_file_error(_options):
        raise DepthUnitError("a --size b.png", "is not in mm.", "Give --depth-unit.")

    with pytest.raises(DepthUnitError) as error_info:
        raise_file_error("data")
    return error_info.value


def test_a_file_error_keeps_its_type_and_its_file(file_error):
    assert str(file_error) == "a --size b.png is not in mm. Give `depth_unit`."


def test_a_translated_error_can_be_sent_to_another_process(file_error):
    assert pickle.loads(pickle.dumps(file_error)).fix == "Give `depth_unit`."


def test_only_the_messages_of_a_report_are_translated():
    get_report = expand_options(TrainOptions)(lambda _: {"problems": [{"file": "a --void", "fix": "Use --void 0."}]})
    assert get_report("data") == {"problems": [{"file": "a --void", "fix": "Use void=0."}]}


def test_log_messages_are_translated(capsys):
    expand_options(TrainOptions)(lambda _: log.warning("%s: increase --minutes.", "50%"))("data")
    assert capsys.readouterr().err == "50%: increase `minutes`.\n"


def test_the_command_keeps_flags(run_command):
    assert "--frames 0 is out of range" in run_command("predict", "image.png", "--frames", 0).stderr


def test_the_api_names_parameters_after_a_command_has_run(run_command):
    run_command("--version")
    with pytest.raises(DepthfuseError, match=r"^frames=0 is out of range"):
        depthfuse.predict_files("image.png", frames=0)

"""The rule for a depth unit that nothing states."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scenes import edit_json, generate_scene, save_image
from scipy.stats import spearmanr

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.inference.depth_estimate import DepthEstimate
from depthfuse.inference.depth_unit_check import UnitEvidence
from depthfuse.inference.depth_validation import ReferenceEstimator, UnitValidator
from depthfuse.structures import Frame

SCENE = generate_scene(1000)
TRUE_DEPTH_M = np.linspace(1, 4, 20 * 30, dtype=np.float32).reshape(20, 30)
IN_DOMAIN = 0.6
NEAR_DOMAIN = 1.1
FAR_FROM_DOMAIN = 1.6


def create_frame(scale=1, domain_distance=IN_DOMAIN, unit="mm", gray_level=128):
    """Return a frame whose depth is `scale` times too large, and whose name is its distance from the domain."""
    return Frame(
        np.full((20, 30, 3), gray_level, np.uint8),
        scale * TRUE_DEPTH_M,
        name=str(domain_distance),
        depth_unit=unit,
        is_unit_assumed=True,
    )


def examine_with_true_depth(frame):
    return UnitEvidence.from_frame(frame, DepthEstimate(TRUE_DEPTH_M, float(frame.name)))


def create_validator(training_record=None, sample_frames=(), scope="directory", grid=(2, 3)):
    config = SimpleNamespace(data=training_record or {}, grid=grid)
    return UnitValidator(SimpleNamespace(examine=examine_with_true_depth), config, lambda: sample_frames, scope)


def is_accepted(validator, frame, own_estimate=None):
    try:
        validator.validate_frame(frame, lambda: own_estimate)
    except DepthfuseError:
        return False
    return True


@pytest.mark.parametrize("estimate_error", [0.75, 1, 1.35])
@pytest.mark.parametrize("step_mm", [1, 0.25, 0.2, 0.1, 0.125, 1000 / 256, 0.3048, 10])
def test_only_the_right_unit_is_confirmed(step_mm, estimate_error):
    assert is_accepted(create_validator(), create_frame(estimate_error / step_mm)) == (step_mm == 1)


def test_estimate_outside_its_domain_confirms_nothing():
    with pytest.raises(DepthfuseError, match=r"median is 2\.5 m.*unlike those.*--depth-unit mm"):
        create_validator().validate_frame(create_frame(1, NEAR_DOMAIN))


@pytest.mark.parametrize(
    ("scale", "domain_distance", "expected"),
    [(1.7, IN_DOMAIN, True), (1.2, NEAR_DOMAIN, True), (5, IN_DOMAIN, False), (1.2, FAR_FROM_DOMAIN, False)],
)
def test_confirmation_extends_only_to_compatible_frames(scale, domain_distance, expected):
    validator = create_validator()
    validator.validate_frame(create_frame())
    assert is_accepted(validator, create_frame(scale, domain_distance)) == expected


@pytest.mark.parametrize("gray_level", [0, 40, 255])
def test_poorly_exposed_frame_confirms_nothing(gray_level):
    frame = create_frame(gray_level=gray_level)
    with pytest.raises(DepthfuseError, match=r"too dark or overexposed.*--depth-unit mm"):
        create_validator(sample_frames=[frame]).validate_frame(frame)


@pytest.mark.parametrize(("scale", "expected"), [(0.4, True), (2.5, True), (0.256, False), (5, False)])
def test_dark_frame_shares_the_unit_of_its_directory_unless_its_scale_differs(scale, expected):
    validator = create_validator(sample_frames=[create_frame()])
    assert is_accepted(validator, create_frame(scale, FAR_FROM_DOMAIN, gray_level=0)) == expected


@pytest.mark.parametrize(("scale", "expected"), [(1.5, True), (4, False)])
def test_dark_frame_is_compared_with_the_median_of_the_training_data(scale, expected):
    validator = create_validator({"depth_unit": "mm", "median_depth_m": 2.5})
    agreeing_estimate = DepthEstimate(4 * TRUE_DEPTH_M, IN_DOMAIN)
    assert is_accepted(validator, create_frame(scale, gray_level=0), agreeing_estimate) == expected


def test_acceptance_of_a_dark_frame_does_not_depend_on_the_earlier_frames():
    validator = create_validator(sample_frames=[create_frame(0.75)])
    validator.validate_frame(create_frame(1.4))
    assert is_accepted(validator, create_frame(0.4, gray_level=0))


def test_dark_frame_that_matches_the_training_data_confirms_no_other_frame():
    validator = create_validator({"depth_unit": "mm", "median_depth_m": 2.5})
    validator.validate_frame(create_frame(1.5, gray_level=0))
    assert not is_accepted(validator, create_frame(4, gray_level=0))


def test_confirmation_does_not_extend_to_another_format():
    validator = create_validator()
    validator.validate_frame(create_frame(unit="m"))
    assert not is_accepted(validator, create_frame(1, NEAR_DOMAIN))


@pytest.mark.parametrize(("sample_distance", "expected"), [(IN_DOMAIN, True), (NEAR_DOMAIN, False)])
def test_later_frame_of_a_directory_can_confirm_the_first(sample_distance, expected):
    validator = create_validator(sample_frames=[create_frame(1, sample_distance)])
    assert is_accepted(validator, create_frame(1, NEAR_DOMAIN)) == expected


@pytest.mark.parametrize(("change", "expected"), [(0.97, True), (0.8, False)])
def test_confirmation_extends_to_later_calls_only_while_depth_is_continuous(change, expected):
    validator = create_validator(scope="calls")
    validator.validate_frame(create_frame())
    frames = [create_frame(change**index, NEAR_DOMAIN) for index in range(1, 30)]
    assert {is_accepted(validator, frame) for frame in frames} == {expected}


@pytest.mark.parametrize("own_estimate", [None, DepthEstimate(TRUE_DEPTH_M, None)])
def test_training_unit_is_not_accepted_for_another_aspect_ratio(own_estimate):
    validator = create_validator({"depth_unit": "mm", "median_depth_m": 2.5}, grid=(2, 7))
    assert not is_accepted(validator, create_frame(1, FAR_FROM_DOMAIN), own_estimate)


def test_confirmation_extends_to_all_frames_of_a_video():
    validator = create_validator(scope="video")
    validator.validate_frame(create_frame())
    assert is_accepted(validator, create_frame(0.2, FAR_FROM_DOMAIN))


@pytest.mark.parametrize(("scale", "expected"), [(1.5, True), (5, False)])
@pytest.mark.parametrize("own_estimate", [None, DepthEstimate(TRUE_DEPTH_M, IN_DOMAIN)])
def test_training_unit_is_accepted_at_the_scale_of_the_training_data(own_estimate, scale, expected):
    validator = create_validator({"depth_unit": "0.25mm", "median_depth_m": 2.5})
    assert is_accepted(validator, create_frame(scale, FAR_FROM_DOMAIN, "0.25mm"), own_estimate) == expected


def test_default_model_confirms_a_scene_that_the_users_model_does_not_know():
    validator = create_validator({"depth_unit": "mm", "median_depth_m": 0.5})
    assert is_accepted(validator, create_frame(), DepthEstimate(TRUE_DEPTH_M / 5, FAR_FROM_DOMAIN))


def test_unit_is_required_if_the_default_model_is_unavailable():
    def find_no_model():
        raise DepthfuseError("The backbone is not cached.")

    with pytest.raises(DepthfuseError, match=r"backbone is not cached.*--depth-unit"):
        UnitValidator(ReferenceEstimator(find_no_model)).validate_frame(create_frame())


def test_disparity_is_detected_by_its_negative_correlation():
    frame = Frame(create_frame().rgb, 6 / TRUE_DEPTH_M, name="0", depth_unit="m", is_unit_assumed=True)
    with pytest.raises(DepthfuseError, match="probably disparity"):
        create_validator().validate_frame(frame)


def test_correlation_matches_scipy_with_ties():
    rng = np.random.default_rng(0)
    measured_m = rng.integers(1, 9, (20, 30)).astype(np.float32)
    estimated_m = measured_m + rng.integers(0, 9, measured_m.shape).astype(np.float32)
    evidence = UnitEvidence.from_frame(
        Frame(np.zeros((20, 30, 3), np.uint8), measured_m), DepthEstimate(estimated_m, 0)
    )
    assert evidence.correlation == pytest.approx(spearmanr(measured_m.ravel(), estimated_m.ravel()).statistic)


@pytest.mark.usefixtures("unreliable_reference")
def test_confirmation_does_not_extend_to_a_call_in_another_unit(model):
    model.predict(SCENE.rgb, SCENE.depth_mm)
    with pytest.raises(DepthfuseError, match='depth_unit="mm"'):
        model.predict(SCENE.rgb, SCENE.depth_mm * 5)


@pytest.mark.usefixtures("unreliable_reference")
def test_frame_in_another_unit_is_skipped_in_a_directory(trained_model_directory):
    for index, scale in enumerate((1, 5, 1)):
        save_image(Path(f"rgb/{index}.png"), SCENE.rgb)
        save_image(Path(f"depth/{index}.png"), SCENE.depth_mm * scale)
    report = depthfuse.predict_files("rgb", depth="depth", model=trained_model_directory)
    assert [Path(error["image"]).name for error in report["errors"]] == ["1.png"]


@pytest.mark.parametrize(("depth_unit", "expected_max_m"), [("mm", 20), ("1/5000m", 4)])
def test_stated_unit_is_not_compared_with_the_estimate(model, depth_unit, expected_max_m):
    prediction = model.predict(SCENE.rgb, SCENE.depth_mm * 5, depth_unit=depth_unit)
    assert prediction.depth.max() == expected_max_m


def test_unit_of_the_training_data_is_the_default(trained_model_directory):
    model_directory = shutil.copytree(trained_model_directory, Path("copy"))
    edit_json(model_directory / "config.json", lambda config: config["data"].update(depth_unit="0.25mm"))
    assert depthfuse.load(model_directory).predict(SCENE.rgb, SCENE.depth_mm * 4).depth.max() == 4


@pytest.mark.parametrize("scale", [0.256, 5])
def test_check_finds_one_frame_in_another_unit(scale, monkeypatch):
    def examine_frame(_, frame):
        return UnitEvidence.from_frame(frame, DepthEstimate(SCENE.depth_mm / 1000, IN_DOMAIN))

    monkeypatch.setattr(ReferenceEstimator, "examine", examine_frame)
    for index in range(20):
        save_image(Path(f"data/images/{index}.png"), SCENE.rgb + index)
        save_image(Path(f"data/depth/{index}.png"), (SCENE.depth_mm * (scale if index == 7 else 1)).astype(np.uint16))
    problems = depthfuse.check("data")["problems"]
    assert [Path(item["file"]).name for item in problems if "stated unit" in item["problem"]] == ["7.png"]


@pytest.mark.usefixtures("unreliable_reference")
@pytest.mark.parametrize("command", ["check", "train", "eval"])
def test_dataset_commands_require_a_unit_that_is_not_confirmed(command, trained_model_directory, run_command):
    for index in range(6):
        scene = generate_scene(index)
        save_image(Path(f"data/images/{index}.png"), scene.rgb)
        save_image(Path(f"data/depth/{index}.png"), scene.depth_mm * 4)
    arguments = [trained_model_directory, "data"] if command == "eval" else ["data"]
    result = run_command(command, *arguments)
    assert result.exit_code == 2
    assert "--depth-unit mm if that median is right" in " ".join((result.stdout + result.stderr).split())

"""Summarizes a comparison in sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from depthfuse.datasets.diagnostics import format_count
from depthfuse.options.choices import LIGHTING_DESCRIPTIONS, METRIC_TITLES

# The predicates for depth variants and for recipes, by whether any metric is significantly (better, worse).
_PREDICATES = {
    (True, False): ("helps", "beats"),
    (False, True): ("hurts", "loses to"),
    (False, False): ("shows no clear gain", "does not clearly differ from"),
    (True, True): ("helps one task and hurts another", "is better on one task and worse on another than"),
}


def summarize_comparison(
    models: Sequence[Mapping[str, Any]], is_depth_ablation: bool, excluded_count: int
) -> list[str]:
    """Return one statement per lighting and per model after the first, followed by caveats.

    `models` are those of compare.json.
    `excluded_count` is the number of frames that were not scored, because they are copies of training images.
    """
    baseline, *others = models
    sentences = [_describe_model(model, baseline, is_depth_ablation) for model in others]
    for lighting in baseline["by_lighting"]:
        sentences += [_describe_gains(model, baseline, is_depth_ablation, lighting) for model in others]
    records = [record for model in others for record in (model, *model["by_lighting"].values())]
    if any(gain["finding"] == "unclear" for record in records for gain in record["gains"].values()):
        sentences.append("An interval that includes 0 is inconclusive. More scored frames or more --seeds narrow it.")
    for model in models:
        if not model["held_out"]:
            sentences.append(
                f"The score of {model['name']} is optimistic: it, or its estimator, was trained on these frames."
            )
    if excluded_count:
        sentences.append(
            f"The scores exclude {format_count(excluded_count, 'copy', 'copies')} of training images, "
            "which `depthfuse check` lists."
        )
    return sentences


def _describe_model(model: Mapping[str, Any], baseline: Mapping[str, Any], is_depth_ablation: bool) -> str:
    """Return the gains of `model` over `baseline`, and its relative training and prediction time."""
    sentence = _describe_gains(model, baseline, is_depth_ablation, "original")
    if not all(item[key] for item in (model, baseline) for key in ("train_s", "predict_ms")):
        return sentence  # a time that is rounded to 0 has no meaningful ratio
    train_ratio = model["train_s"] / baseline["train_s"]
    predict_ratio = model["predict_ms"] / baseline["predict_ms"]
    return f"{sentence} It takes {train_ratio:.2f} times as long to train, and {predict_ratio:.2f} to predict."


def _describe_gains(
    model: Mapping[str, Any], baseline: Mapping[str, Any], is_depth_ablation: bool, lighting: str
) -> str:
    """Return a sentence with the gains of `model` over `baseline` under `lighting`."""
    gains = model["by_lighting"].get(lighting, model)["gains"]
    findings = {gain["finding"] for gain in gains.values()}
    depth_predicate, recipe_predicate = _PREDICATES["better" in findings, "worse" in findings]
    if is_depth_ablation:
        claim = f"{model['name'].capitalize()} {depth_predicate}"
    else:
        claim = f"{model['name']} {recipe_predicate} {baseline['name']}"
    if lighting != "original":
        claim += f" {LIGHTING_DESCRIPTIONS[lighting]}"
    values = ", ".join(f"{METRIC_TITLES[metric]} {_format_gain(gain)}" for metric, gain in gains.items())
    return f"{claim}: {values}."


def _format_gain(gain: Mapping[str, Any]) -> str:
    points = f"{100 * gain['gain']:+.1f} points"
    if gain["margin"] is None:
        return f"{points}, on too few frames for an interval"
    return f"{points} ({100 * gain['low']:+.1f} to {100 * gain['high']:+.1f})"

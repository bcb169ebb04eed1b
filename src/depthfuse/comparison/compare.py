"""The API function `compare`, which measures whether depth helps on a dataset."""

import json
import time
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import fmean
from typing import Any

from depthfuse.comparison.run_evaluation import EvaluatedRun, evaluate_run, measure_latencies_ms, sum_training_seconds
from depthfuse.comparison.statistics import COMPARED_METRICS, compute_gains
from depthfuse.comparison.summary import summarize_comparison
from depthfuse.comparison.variants import Variant, is_depth_ablation, prepare_variants
from depthfuse.errors import DepthfuseError
from depthfuse.evaluation.lighting import reject_precomputed_inputs
from depthfuse.io.files import read_json, write_atomically
from depthfuse.options.choices import (
    DEFAULT_RECIPE,
    REPORT_FILE,
    Lighting,
    parse_list,
    parse_simulated_lightings,
    parse_tasks,
)
from depthfuse.options.declaration import expand_options
from depthfuse.options.training_commands import CompareOptions
from depthfuse.progress import log
from depthfuse.reports.comparison_report import write_comparison_report
from depthfuse.reports.label_counts import format_model_label_warning
from depthfuse.training import distributed
from depthfuse.training.history import read_history
from depthfuse.training.pipeline import train_stages
from depthfuse.training.run_directory import open_run
from depthfuse.training.run_state import Run
from depthfuse.training.time_budget import TimeBudget

_RESULT_FILE = "compare.json"
_MAX_SEEDS = 50

_RunsByVariant = dict[str, list[EvaluatedRun]]  # by variant name, with one run per seed


@expand_options(CompareOptions)
def compare(options: CompareOptions) -> dict[str, Any]:
    """Train one recipe with each depth source, or several recipes, and compare each model with the first.

    Returns:
        The contents of compare.json: the `models` with their `scores` and `gains`, whether any of them `helps`
        significantly, and a summary in sentences as `verdict`.
    """
    if not 2 <= options.seeds <= _MAX_SEEDS:
        raise DepthfuseError(
            f"--seeds {options.seeds} is out of range. Give 2 to {_MAX_SEEDS}: one seed has no measurable variance."
        )
    # These may be iterators, and are read more than once.
    options = replace(
        options,
        recipe=parse_list(options.recipe) or [DEFAULT_RECIPE],
        task=parse_tasks(options.task),
        lighting=parse_simulated_lightings(options.lighting),
    )
    with distributed.init_process_group(), open_run("compare", options) as run:
        if not run.is_finished:
            variants = prepare_variants(run)
            seeds = [(run.options.seed + offset) % 2**32 for offset in range(run.options.seeds)]
            runs = _train_and_evaluate(run, variants, seeds)
            distributed.run_on_rank_zero(partial(_write_results, run, variants, runs, seeds))
        result_path = run.directory / _RESULT_FILE
        return distributed.run_on_rank_zero(lambda: read_json(result_path, dict[str, Any], "Compare again."))


def _train_and_evaluate(run: Run[CompareOptions], variants: list[Variant], seeds: list[int]) -> _RunsByVariant:
    """Train and evaluate each variant with each seed, in subdirectories of the run's directory."""
    runs: _RunsByVariant = {variant.name: [] for variant in variants}
    lightings = parse_simulated_lightings(run.options.lighting)
    reject_precomputed_inputs(lightings, has_precomputed_inputs=any(item.has_precomputed_inputs for item in variants))
    feature_keys: dict[tuple, str] = {}
    for run_number, (seed, variant) in enumerate(product(seeds, variants), 1):
        log.info("Run %d of %d: %s, seed %d.", run_number, len(seeds) * len(variants), variant.name, seed)
        directory = run.directory / f"{variant.name.replace(' ', '-').replace(':', '-')}-{seed}"
        config = replace(variant.config, seed=seed)
        budget = TimeBudget(time.monotonic(), minutes=None)
        saved = train_stages(variant.stage, config, directory, budget, feature_keys=feature_keys)
        evaluate = partial(evaluate_run, saved, variant, run.options.split, lightings, with_details=seed == seeds[0])
        runs[variant.name].append(distributed.run_on_rank_zero(evaluate))
    return runs


def _write_results(run: Run[CompareOptions], variants: list[Variant], runs: _RunsByVariant, seeds: list[int]) -> None:
    """Write the HTML report and compare.json."""
    first_runs = {name: variant_runs[0] for name, variant_runs in runs.items()}
    baseline = variants[0]
    conditions = first_runs[baseline.name].saved.config.scores or {}
    metrics = [
        metric
        for metric in COMPARED_METRICS
        if all(first_run.scores["original"].overall[metric] is not None for first_run in first_runs.values())
    ]
    if not metrics:
        raise DepthfuseError(
            f"{conditions['split']} has no annotations to score the models on. Choose another --split."
        )
    latencies_ms = measure_latencies_ms(variants, list(first_runs.values()))
    models = [
        _build_model_record(name, runs, metrics, latency) for name, latency in zip(runs, latencies_ms, strict=True)
    ]
    held_out_gains = [gain for model in models if model["held_out"] for gain in model["gains"].values()]
    excluded_count = first_runs[baseline.name].excluded_count
    sentences = summarize_comparison(models, is_depth_ablation(run.options), excluded_count)
    if warning := format_model_label_warning(conditions["model_labelled"]):
        sentences.append(warning)
    result = {
        "data": baseline.stage.data.train.root.resolve().name,
        "out": str(run.directory),
        "page": str(run.directory / REPORT_FILE),
        "twins": is_depth_ablation(run.options),  # whether the models differ only in their depth source
        "helps": any(gain["finding"] == "better" for gain in held_out_gains),
        "verdict": sentences,
        "split": conditions["split"],
        "lighting": list(first_runs[baseline.name].scores),
        "frames": conditions["frames"],
        "model_labelled": conditions["model_labelled"],
        "excluded_duplicates": excluded_count,
        "seeds": seeds,
        "steps": baseline.stage.recipe.steps,
        "metrics": metrics,
        "models": models,
    }
    details = {name: first_run.details for name, first_run in first_runs.items() if first_run.details}
    histories = {name: read_history(first_run.saved.directory) for name, first_run in first_runs.items()}
    write_comparison_report(run.directory / REPORT_FILE, result, details, histories)
    with write_atomically(run.directory / _RESULT_FILE) as path:
        path.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")


def _build_model_record(name: str, runs: _RunsByVariant, metrics: list[str], latency_ms: float) -> dict[str, Any]:
    """Return the entry of the variant `name` in compare.json. The first variant of `runs` is the baseline."""
    variant_runs = runs[name]
    return {
        "name": name,
        "recipe": variant_runs[0].saved.config.recipe["name"],
        "held_out": all((run.saved.config.scores or {})["held_out"] for run in variant_runs),
        **_build_score_record(name, runs, metrics, "original"),
        "train_s": round(fmean(sum_training_seconds(run.saved) for run in variant_runs), 1),
        "predict_ms": latency_ms,
        "by_distance": variant_runs[0].scores["original"].overall["by_distance"],
        "by_lighting": {
            lighting: _build_score_record(name, runs, metrics, lighting)
            for lighting in variant_runs[0].scores
            if lighting != "original"
        },
    }


def _build_score_record(name: str, runs: _RunsByVariant, metrics: list[str], lighting: Lighting) -> dict[str, Any]:
    """Return the mean `scores`, the `gains` and the `runs` of the variant `name` under `lighting`."""
    baseline_name = next(iter(runs))
    variant_scores = [run.scores[lighting] for run in runs[name]]
    gains = {}
    if name != baseline_name:
        baseline_scores = [run.scores[lighting] for run in runs[baseline_name]]
        comparison_count = len(metrics) * (len(runs) - 1)
        gains = {metric: compute_gains(baseline_scores, variant_scores, metric, comparison_count) for metric in metrics}
    return {
        "scores": {metric: fmean(scores.overall[metric] for scores in variant_scores) for metric in metrics},
        "gains": gains,
        "runs": [
            {"model": str(run.saved.directory)} | {metric: run.scores[lighting].overall[metric] for metric in metrics}
            for run in runs[name]
        ],
    }

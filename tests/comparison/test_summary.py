"""The summary sentences of `compare`."""

from depthfuse.comparison.summary import summarize_comparison

GAIN = {"gain": 0.02, "low": 0.01, "high": 0.03, "margin": 0.01, "finding": "better"}


def summarize_times(baseline_train_s, excluded_count=0):
    baseline = {"name": "a", "held_out": True, "gains": {}, "train_s": baseline_train_s, "predict_ms": 10}
    model = {"name": "b", "held_out": True, "gains": {"miou": GAIN}, "train_s": 0.1, "predict_ms": 15}
    baseline["by_lighting"] = model["by_lighting"] = {}
    return summarize_comparison([baseline, model], is_depth_ablation=False, excluded_count=excluded_count)


def test_times_are_relative_to_the_baseline():
    assert summarize_times(0.2)[0].endswith("It takes 0.50 times as long to train, and 1.50 to predict.")


def test_a_time_that_is_rounded_to_zero_has_no_ratio():
    assert summarize_times(0.0) == ["b beats a: mIoU +2.0 points (+1.0 to +3.0)."]


def test_excluded_duplicates_are_counted():
    assert "exclude 2 copies of training images" in summarize_times(0.2, excluded_count=2)[1]

"""Evaluation metrics. Each accumulates frames with `update`, combines with `merge`, and reduces with `compute`."""

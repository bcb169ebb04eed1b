"""The HTML reports and plots of `check`, `train`, `eval` and `compare`."""

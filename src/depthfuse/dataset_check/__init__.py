"""The `check` command, and the checks that it shares with `train` which need a model or a recipe."""

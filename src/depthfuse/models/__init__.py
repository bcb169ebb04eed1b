"""The model families. Each sub-package exports `config.FAMILY`, and keeps its recipes in `recipes/*.toml`."""

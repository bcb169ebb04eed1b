"""Saved-model configuration, recipes and input sizes. Nothing here imports PyTorch."""

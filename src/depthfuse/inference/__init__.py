"""Prediction with a saved model. Only `backends.pytorch` imports PyTorch."""

"""Evaluation of a model on a labeled dataset."""

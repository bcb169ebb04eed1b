"""Semantic segmentation by feature concatenation and by multi-task training."""

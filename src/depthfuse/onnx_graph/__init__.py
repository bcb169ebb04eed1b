"""Tracing, quantization and caching of a model's ONNX graph."""

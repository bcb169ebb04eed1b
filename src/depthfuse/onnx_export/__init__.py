"""Export of a model as a standalone ONNX file."""

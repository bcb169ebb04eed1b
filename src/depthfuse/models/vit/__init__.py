"""The default model: a DINOv2 backbone with a depth encoder and one head per task."""

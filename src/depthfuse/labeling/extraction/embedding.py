"""Describes images by the class token of the pretrained DINOv2."""

import numpy as np
from numpy.typing import NDArray

from depthfuse.config.model_store import find_model
from depthfuse.inference.backends.onnx_runtime import load_onnx_runtime_graph
from depthfuse.options.choices import DEFAULT_MODEL
from depthfuse.progress import track_progress


class ImageEmbedder:
    """The default model's backbone without that model's adapters, which are specific to its indoor classes."""

    def __init__(self, threads: int | None) -> None:
        saved = find_model(DEFAULT_MODEL)
        self._run_graph = load_onnx_runtime_graph(saved.config.architecture.build_embedding_graph(saved), threads)

    def embed_images(self, images: list[NDArray[np.uint8]]) -> NDArray[np.float32]:
        """Return the (N, C) unit vectors of N RGB images."""
        tracked_images = track_progress(images, len(images), "Comparing")
        return np.concatenate([self._run_graph({"image": image[None]})["embedding"] for image in tracked_images])

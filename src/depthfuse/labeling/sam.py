"""Runs SAM 2 in Transformers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from transformers import Sam2Config, Sam2Model
from transformers.utils import logging

from depthfuse.errors import FileError
from depthfuse.io.hub import CONFIG_FILE, SEGMENTER_FIX
from depthfuse.nn.devices import select_device, use_thread_count
from depthfuse.structures import RgbImage

_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255
_FEATURE_STRIDES = (4, 8, 16)


@contextmanager
def _hide_progress_bars() -> Iterator[None]:
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


class Sam:
    """The SAM 2 checkpoint in `directory`, at any input size that is a multiple of 32."""

    def __init__(self, directory: Path, device: str, threads: int | None, initial_size: int) -> None:
        self._directory = directory
        self._device = select_device(device)
        self._threads = threads
        self._model_by_size = {initial_size: self._load_model(initial_size)}

    def predict_masks(self, image: RgbImage, prompts: list[NDArray], size: int) -> Iterator[tuple[NDArray, float]]:
        """Yield each prompt's (size / 4, size / 4) mask logits, which span `image`, and its predicted IoU.

        A prompt is a (4,) xyxy box or (K, 2) points, as fractions of the image's size.
        """
        if size not in self._model_by_size:
            self._model_by_size[size] = self._load_model(size)
        model = self._model_by_size[size]
        interpolation = cv2.INTER_AREA if min(image.shape[:2]) > size else cv2.INTER_LINEAR
        pixels = (cv2.resize(image, (size, size), interpolation=interpolation) - _MEAN) / _STD
        pixel_values = torch.from_numpy(pixels).permute(2, 0, 1)[None].to(self._device)
        with use_thread_count(self._threads), torch.inference_mode():
            embeddings = model.get_image_embeddings(pixel_values)
        for prompt in prompts:
            coordinates = torch.tensor(prompt * size, dtype=torch.float32, device=self._device)[None, None]
            inputs = {"input_boxes" if prompt.ndim == 1 else "input_points": coordinates}
            with use_thread_count(self._threads), torch.inference_mode():
                output = model(image_embeddings=embeddings, multimask_output=False, **inputs)
            yield output.pred_masks[0, 0, 0].cpu().numpy(), output.iou_scores.item()

    @_hide_progress_bars()
    def _load_model(self, size: int) -> Sam2Model:
        try:
            fields = json.loads((self._directory / CONFIG_FILE).read_bytes())
            # A published checkpoint also has the video model's layers, which images do not need.
            config = Sam2Config(
                vision_config=fields["vision_config"]
                | {"backbone_feature_sizes": [[size // stride] * 2 for stride in _FEATURE_STRIDES]},
                prompt_encoder_config=fields["prompt_encoder_config"] | {"image_size": size},
                mask_decoder_config=fields["mask_decoder_config"] | {"dynamic_multimask_via_stability": False},
            )
            loaded: Any = Sam2Model.from_pretrained(
                self._directory, config=config, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        except Exception as error:  # Transformers propagates the errors of its parsers and validators
            problem = f"is not a SAM 2 model ({type(error).__name__}: {error})."
            raise FileError(self._directory, problem, SEGMENTER_FIX) from None
        model, status = loaded
        if status["missing_keys"]:
            raise FileError(self._directory, f"lacks the weight {min(status['missing_keys'])}.", SEGMENTER_FIX)
        return model.to(self._device)

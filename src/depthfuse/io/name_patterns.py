"""The words by which the name of a file or a directory indicates its content."""

import re

from depthfuse.io.file_pairing import DEPTH_WORDS, MASK_WORDS, RADIAL_DEPTH_WORDS

PREVIEW_WORDS = "vis|viz|previews?|overlays?|colou?r_?maps?|colou?ri[sz]ed|colou?red|thumbnails"


def compile_word_pattern(alternatives: str) -> re.Pattern[str]:
    """Compile a case-insensitive pattern that matches `alternatives` only where no letter is adjacent."""
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])", re.IGNORECASE)


DEPTH_PATTERN = compile_word_pattern(DEPTH_WORDS)
MASK_PATTERN = compile_word_pattern(MASK_WORDS)
DISPARITY_PATTERN = compile_word_pattern("disparity|disp")
RADIAL_DEPTH_PATTERN = compile_word_pattern(RADIAL_DEPTH_WORDS)
PREVIEW_PATTERN = compile_word_pattern(PREVIEW_WORDS)
# It matches conf_map, but not conf_room.
CONFIDENCE_PATTERN = compile_word_pattern(r"confidence|conf(?![-_ ]+(?!map|depth|frame|im|vi[sz])[a-z])")
# The other arrays that renderers write for each frame.
RENDER_PASS_PATTERN = compile_word_pattern("normals|albedo|flow|motion_vectors|point_?cloud|bounding_box")
METADATA_PATTERN = compile_word_pattern(
    "meta(?:data)?|(?:in|ex)trinsics?|calib(?:ration)?|info|param(?:eter)?s?|scale|timestamps?|poses?"
)

_IMAGE_PATTERN = compile_word_pattern("rgb|colou?r|photo|gr[ae]y|mono|ir|infrared")
_COLOR_PATTERN = compile_word_pattern("rgb|colou?r")
_ALIGNMENT_PATTERN = compile_word_pattern("to|aligned")


def is_depth_name(stem: str) -> bool:
    """Return whether a stem names a depth map, as aligned_depth_to_color does and depth_cam_rgb does not."""
    *prefixes, suffix = DEPTH_PATTERN.split(stem)
    if not prefixes:
        return False
    return _ALIGNMENT_PATTERN.search(suffix) is not None or _COLOR_PATTERN.search(suffix) is None


def is_image_name(stem: str) -> bool:
    """Return whether a stem names a color, grayscale or infrared image."""
    return _IMAGE_PATTERN.search(stem) is not None and not is_depth_name(stem)

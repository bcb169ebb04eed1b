"""Renders self-contained HTML reports. All values are escaped, and a report can neither load nor run anything."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from depthfuse.io.files import write_atomically
from depthfuse.visualization.colors import get_class_colors


def write_html(path: Path, template_name: str, **variables: object) -> None:
    """Render a template of `templates/` with `variables`, and write it to `path` atomically."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with write_atomically(path) as partial_path:
        partial_path.write_text(environment.get_template(template_name).render(variables), "utf-8", "replace")


def get_css_colors(mask_classes: tuple[str, ...], box_classes: tuple[str, ...]) -> dict[str, str]:
    """Return each class's overlay color as "#rrggbb", by class name."""
    return {name: f"#{bytes(color).hex()}" for name, color in get_class_colors(mask_classes, box_classes).items()}


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

"""The top-level structure of a COCO annotation file, which datasets and the COCO results writer both read."""

import msgspec

from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.json_documents import open_json_document

COCO_FIX = "Export the annotations again as COCO JSON."


class CocoImage(msgspec.Struct):
    """An entry of `images`."""

    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None
    model_labelled: bool | None = False  # written by `label`


class CocoCategory(msgspec.Struct):
    """An entry of `categories`."""

    id: int
    name: str | int


class CocoDocument(msgspec.Struct):
    """A COCO file. Each annotation stays undecoded JSON, which takes far less memory than Python objects."""

    images: list[CocoImage]
    annotations: list[msgspec.Raw]
    categories: list[CocoCategory]


def read_coco_ids(path: str) -> tuple[list[tuple[str, int | str]], dict[str, int]]:
    """Return each image's file name and id, and each category's id by its normalized name."""
    with open_json_document(path, CocoDocument, COCO_FIX) as document:
        images = [(image.file_name, image.id) for image in document.images]
        category_ids = {normalize_class_name(str(category.name)): category.id for category in document.categories}
    return images, category_ids

"""Puts a dataset's classes in the order of a model's, even if the two come from different annotation formats."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from depthfuse.config.model_config import ModelConfig
from depthfuse.datasets.annotations.base import is_background
from depthfuse.datasets.class_lists import has_background
from depthfuse.datasets.dataset import Dataset
from depthfuse.datasets.diagnostics import format_count
from depthfuse.datasets.validation.mask_values import resolve_binary_classes
from depthfuse.datasets.void_classes import ignore_void_box_classes, ignore_void_mask_classes
from depthfuse.errors import DepthfuseError
from depthfuse.io.class_names import normalize_class_name
from depthfuse.io.masks import encode_runs
from depthfuse.options.choices import Task
from depthfuse.structures import Category

_ABSENT_CLASS = Category(-1, "")  # the placeholder for a class of the model that the dataset lacks
_BLACK_AND_WHITE = {0, 255, 65535}  # the values of a binary mask with 8 or 16 bits


def map_to_model_classes(dataset: Dataset, config: ModelConfig, tasks: Collection[Task]) -> Dataset:
    """Return `dataset` with class index i meaning the model's class i. Classes keep the ids that its files use.

    A class with a name such as `unlabeled` is ignored, unless the model was trained on it.
    """
    architecture = config.architecture
    if "segment" in tasks:
        model_classes = architecture.mask_classes
        _require_merged_classes(dataset, model_classes)
        dataset = _resolve_mask_values(dataset, model_classes, config.void)
        dataset = ignore_void_mask_classes(dataset, retained_classes=model_classes)
        data_classes = [category for category in dataset.mask_classes or model_classes if category.id != dataset.void]
        dataset = replace(dataset, mask_classes=_match_classes(data_classes, model_classes, dataset.root, is_mask=True))
    if "detect" in tasks:
        _require_merged_classes(dataset, architecture.box_classes)
        dataset = ignore_void_box_classes(dataset, retained_classes=architecture.box_classes)
        box_classes = _match_classes(dataset.box_classes, architecture.box_classes, dataset.root, is_mask=False)
        dataset = replace(dataset, box_classes=box_classes)
    return dataset


def find_absent_box_indices(dataset: Dataset) -> list[int]:
    """Return the indices of the model's box classes that `dataset`, a result of `map_to_model_classes`, lacks."""
    return [index for index, category in enumerate(dataset.box_classes) if category == _ABSENT_CLASS]


def _require_merged_classes(dataset: Dataset, model_classes: Sequence[Category]) -> None:
    """Raise DepthfuseError if the model has a class that `merge` replaces, and that the labels thus lack."""
    for category in model_classes:
        name = normalize_class_name(category.name)
        if (new_name := dataset.merged_names.get(name, name)) != name:
            raise DepthfuseError(
                f"The model has the class {name!r}, which `merge` in the dataset.yaml of {dataset.root} replaces with "
                f"{new_name!r}. Evaluate it without `merge`, or train a model on the merged classes."
            )


def _resolve_mask_values(dataset: Dataset, model_classes: Sequence[Category], model_void: int | None) -> Dataset:
    """Interpret the mask files' values as training does. The model's void value applies unless it hides a class."""
    mask_paths = [sample.mask for sample in dataset.samples if isinstance(sample.mask, str)]
    if not mask_paths:
        return dataset
    values: set[int] = set()
    for path in mask_paths:
        run_values, _ = encode_runs(dataset.read_mask_file(path))
        values.update(run_values.tolist())
        if not values <= _BLACK_AND_WHITE:  # only binary masks require reading every file
            break
    if len(model_classes) == 2 or dataset.mask_classes:
        binary_dataset = resolve_binary_classes(dataset, values)
        if binary_dataset is not None:
            return binary_dataset
    if dataset.mask_classes is None and _has_appended_background(model_classes):
        raise DepthfuseError(
            f"The masks in {dataset.root} have no class names, and this model's background is not 0, as it may be "
            "in them. Add a classes.txt with the model's names in the order of the masks' values."
        )
    if dataset.is_void_explicit:
        return dataset
    model_keys = set(map(_get_match_key, model_classes))
    data_classes = dataset.mask_classes or model_classes
    class_ids = {category.id for category in data_classes if _get_match_key(category) in model_keys}
    void = next((value for value in (model_void, 255) if value is not None and value not in class_ids), None)
    if values == {0, 255} and void == 255:  # a model that predicts only class 0 would get a perfect score
        raise DepthfuseError(
            f"The masks in {dataset.root} contain one class and 255, which is void to this model. "
            "Save them with the ids that it was trained on, or pass --void 255 if white does mean unlabeled."
        )
    return replace(dataset, void=void)


def _match_classes(
    data_classes: Sequence[Category], model_classes: Sequence[Category], root: Path, is_mask: bool
) -> tuple[Category, ...]:
    """Return the dataset's class for each model class. In masks, a background that the model lacks is appended."""
    class_by_key = {_get_match_key(category): category for category in data_classes}
    matches = [class_by_key.get(_get_match_key(category)) for category in model_classes]
    if _are_unnamed(data_classes) or _are_unnamed(model_classes):
        class_by_id = {category.id: category for category in data_classes if category not in matches}
        matches = [
            match or class_by_id.get(category.id) for match, category in zip(matches, model_classes, strict=True)
        ]
        if is_mask and _is_binary_pair(data_classes, model_classes):
            counterparts = zip(_sort_background_first(model_classes), _sort_background_first(data_classes), strict=True)
            matches = list(map(dict(counterparts).get, model_classes))
        elif is_mask and _has_ambiguous_ids(data_classes, model_classes):
            raise DepthfuseError(
                f"The model's classes have no names, and the background in {root} is not 0, so their ids may differ. "
                "Evaluate it on mask files, or train it with a classes.txt."
            )
    unmatched = [category for category in data_classes if category not in matches]
    background = [category for category in unmatched if is_mask and is_background(category.name)][:1]
    unknown_names = [category.name for category in unmatched if category not in background]
    if unknown_names:
        listed_names = unknown_names if len(unknown_names) <= 5 else [*unknown_names[:5], "..."]
        raise DepthfuseError(
            f"{root} has {format_count(len(unknown_names), 'class', 'classes')} that the model lacks "
            f"({', '.join(listed_names)}). "
            "Use the model's names, exclude that task with --task, or train a model on this data."
        )
    return (*(match or _ABSENT_CLASS for match in matches), *background)


def _get_match_key(category: Category) -> str:
    """Return the normalized name by which classes are matched. All spellings of the background are equal."""
    return "background" if is_background(category.name) else normalize_class_name(category.name)


def _are_unnamed(categories: Sequence[Category]) -> bool:
    """Return whether all classes but the background are named by their id."""
    return all(category.name == str(category.id) or is_background(category.name) for category in categories)


def _is_binary_pair(data_classes: Sequence[Category], model_classes: Sequence[Category]) -> bool:
    """Return whether both sides have one foreground class and a background, which then match regardless of ids."""
    is_black_and_white = [category.id for category in data_classes] in ([0, 255], [0, 65535])
    return len(model_classes) == len(data_classes) == 2 and (is_black_and_white or has_background(data_classes))


def _has_ambiguous_ids(data_classes: Sequence[Category], model_classes: Sequence[Category]) -> bool:
    """Return whether the model's id 0 may be a background while the dataset's id 0 is an object class."""
    return _are_unnamed(model_classes) and _has_appended_background(data_classes) and not has_background(model_classes)


def _has_appended_background(categories: Sequence[Category]) -> bool:
    """Return whether the background has the highest id, which polygon annotations get if a class has id 0."""
    ids = sorted(category.id for category in categories)
    if not ids or ids[0] != 0 or ids[-1] == 0:
        return False
    return any(is_background(category.name) and category.id == ids[-1] for category in categories)


def _sort_background_first(categories: Sequence[Category]) -> list[Category]:
    return sorted(categories, key=lambda category: (not is_background(category.name), category.id))

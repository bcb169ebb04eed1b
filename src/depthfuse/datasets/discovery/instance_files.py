"""Step 8 of discovery: give each object in the instance-id images that dataset.yaml names a class."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from depthfuse.concurrency import get_cpu_count, map_ordered
from depthfuse.datasets.annotations.base import IGNORE_CLASS_NAME, IGNORE_VALUE, is_background
from depthfuse.datasets.annotations.instance_ids import InstanceIdSource
from depthfuse.datasets.class_lists import build_mask_classes
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions, Void
from depthfuse.datasets.dataset import DEFAULT_VOID, UNSPLIT, Dataset, Sample, mark_outlined_splits
from depthfuse.datasets.diagnostics import Diagnostic, Diagnostics
from depthfuse.datasets.reading_progress import track_reading
from depthfuse.errors import FileError
from depthfuse.io.masks import encode_runs, read_instance_ids
from depthfuse.io.orientation import format_aspect_ratio_mismatch, has_same_aspect_ratio, resize_nearest
from depthfuse.structures import Category

_MIN_MAJORITY_FRACTION = 0.8  # of an object's pixels in the semantic mask; below it, a warning is given

# The problem and the fix of each warning.
_MIXED_OBJECT_WARNING = (
    "has an id that covers several classes of the semantic mask.",
    "It gets the most frequent class. Give each object in an image an id of its own.",
)
_NO_BACKGROUND_WARNING = (
    "has no pixel with the value 0, so its background is read as an object.",
    "Give the pixels of no object the value 0, or black in a color image.",
)


@dataclass(frozen=True)
class _FileClasses:
    """The class id of each value in one instance-id image. IGNORE_VALUE marks unlabeled pixels."""

    objects: dict[int, int]
    crowds: dict[int, int]
    warning: tuple[str, str] | None = None


def attach_instance_files(
    dataset: Dataset,
    paths: Sequence[str | None],
    listed_classes: Sequence[Category],
    config_file: DatasetConfigFile,
    options: DatasetReadOptions,
    diagnostics: Diagnostics,
) -> Dataset:
    """Return `dataset` with the objects in `paths`, one for each sample. Without mask files, they are its masks too."""
    void = config_file.config.void if options.void is None else options.void
    classifier = _Classifier(dataset, listed_classes, config_file, void)
    path_by_index = {
        index: path
        for index, (sample, path) in enumerate(zip(dataset.samples, paths, strict=True))
        if path and (options.splits is None or sample.split in (*options.splits, UNSPLIT))
    }
    classes_by_index = _classify_files(classifier, dataset, path_by_index, options.deadline, diagnostics)

    class_ids = {class_id for result in classes_by_index.values() for class_id in result.objects.values()}
    name_by_id = {class_id: classifier.get_class_name(class_id) for class_id in sorted(class_ids - {IGNORE_VALUE})}
    box_classes = tuple(Category(class_id, name) for class_id, name in name_by_id.items() if not is_background(name))
    name_by_id = {category.id: category.name for category in box_classes} | {IGNORE_VALUE: IGNORE_CLASS_NAME}

    samples = list(dataset.samples)
    outlined_splits = set()
    for index, result in classes_by_index.items():
        names = (_map_to_names(class_id_by_value, name_by_id) for class_id_by_value in (result.objects, result.crowds))
        source = InstanceIdSource(path_by_index[index], *names)
        mask = samples[index].mask if classifier.has_mask_files else source
        samples[index] = replace(samples[index], mask=mask, boxes=source)
        if set(source.class_name_by_value.values()) - {IGNORE_CLASS_NAME}:
            outlined_splits.add(samples[index].split)

    for warning in (_MIXED_OBJECT_WARNING, _NO_BACKGROUND_WARNING):
        warned_paths = [path_by_index[index] for index, result in classes_by_index.items() if result.warning == warning]
        diagnostics.add_for_files("warning", warned_paths, *warning)
    if classes_by_index and not box_classes and not diagnostics.has_errors:
        fix = "An object has an id above 0, and a class that is neither the background nor void."
        diagnostics.add_error(config_file.path, "has `instances` whose files contain no object.", fix)

    dataset = replace(dataset, samples=mark_outlined_splits(samples, outlined_splits), box_classes=box_classes)
    if classifier.has_mask_files:
        return dataset
    return replace(dataset, mask_classes=build_mask_classes(box_classes, set(name_by_id.values())))


def _classify_files(
    classifier: _Classifier, dataset: Dataset, path_by_index: dict[int, str], deadline: float, diagnostics: Diagnostics
) -> dict[int, _FileClasses]:
    """Return the classes in each valid file by sample index, and add an error for each other file."""

    def classify_file(index: int) -> _FileClasses | FileError:
        try:
            return classifier.classify_values(path_by_index[index], dataset.samples[index])
        except FileError as error:
            return error

    classes_by_index = {}
    results = map_ordered(classify_file, path_by_index, get_cpu_count(), buffer_size=4 * get_cpu_count())
    tracked_results = track_reading(results, len(path_by_index), dataset.root, deadline)
    for index, result in zip(path_by_index, tracked_results, strict=True):
        if isinstance(result, FileError):
            diagnostics.add(Diagnostic.from_error(result), dataset.samples[index].split)
        else:
            classes_by_index[index] = result
    return classes_by_index


def _map_to_names(class_id_by_value: dict[int, int], name_by_id: dict[int, str]) -> dict[int, str]:
    """Return the class name of each value whose class id is in `name_by_id`."""
    return {value: name_by_id[class_id] for value, class_id in class_id_by_value.items() if class_id in name_by_id}


class _Classifier:
    """Takes an object's class from `instance_divisor`, else from a list of one class, else from the semantic mask."""

    def __init__(
        self, dataset: Dataset, listed_classes: Sequence[Category], config_file: DatasetConfigFile, void: Void | None
    ) -> None:
        self._dataset = dataset
        self._name_by_id = {category.id: category.name for category in listed_classes}
        self._divisor = config_file.config.instance_divisor
        self._is_void_explicit = void is not None
        self._void = DEFAULT_VOID if void is None and DEFAULT_VOID not in self._name_by_id else void
        object_ids = [category.id for category in listed_classes if not is_background(category.name)]
        self._single_class_id = object_ids[0] if len(object_ids) == 1 else None
        self.has_mask_files = any(sample.mask for sample in dataset.samples)
        if self._divisor is None and self._single_class_id is None and not self.has_mask_files:
            fix = (
                "Name the only class, as in `classes: [apple]`. For several classes, add semantic masks, or write "
                "`instance_divisor: 1000` if each value is class id * 1000 + index."
            )
            raise FileError(config_file.path, "has `instances`, but nothing gives each object's class.", fix)

    def get_class_name(self, class_id: int) -> str:
        """Return the listed name of `class_id`, or else the id as text."""
        return self._name_by_id.get(class_id, str(class_id))

    def classify_values(self, path: str, sample: Sample) -> _FileClasses:
        """Return the classes of the values in the instance-id image at `path`. Raise FileError for an unknown one."""
        instance_ids = read_instance_ids(path)
        if self._divisor is not None:
            classes = self._divide_values(_list_values(instance_ids), self._divisor, path)
        elif self._single_class_id is not None:
            return self._assign_single_class(instance_ids, self._single_class_id, path)
        else:
            classes = self._find_majority_classes(instance_ids, sample, path)
        for value, class_id in classes.objects.items():
            if self._name_by_id and class_id != IGNORE_VALUE and class_id not in self._name_by_id:
                problem = f"has the value {value} of the class id {class_id}, which is not in the class list."
                raise FileError(path, problem, "Correct the file or the class list.")
        return classes

    def _divide_values(self, values: list[int], divisor: int, path: str) -> _FileClasses:
        """Read each value as class id * `divisor` + index. A smaller value is the class id of a crowd."""
        objects = {value: value // divisor for value in values if value >= divisor}
        objects |= {
            value: IGNORE_VALUE for value in values if self._is_void(value) or self._is_void(objects.get(value, value))
        }
        crowds = {value: value for value in values if value not in objects}
        first_name = self._name_by_id.get(0, "background")
        if not is_background(first_name) and (unlisted_values := crowds.keys() - self._name_by_id.keys()):
            problem = f"has the value {min(unlisted_values)}, which is below `instance_divisor` and is not a class id."
            fix = f"The class {first_name} has the id 0, which cannot have objects. Number the classes from 1."
            raise FileError(path, problem, fix)
        return _FileClasses(objects, crowds)

    def _assign_single_class(self, instance_ids: NDArray, class_id: int, path: str) -> _FileClasses:
        """Give all values but void `class_id`. Raise FileError if 255 could be either."""
        values = _list_values(instance_ids)
        if not self._is_void_explicit and DEFAULT_VOID in values and DEFAULT_VOID - 1 not in values:
            fix = "Write `void: none` in dataset.yaml if it is an object, and otherwise `void: 255`."
            raise FileError(path, "has the value 255, which may be an object or mark unlabeled pixels.", fix)
        void_values = (IGNORE_VALUE, self._void) if self._is_void_explicit else (IGNORE_VALUE,)
        objects = {value: IGNORE_VALUE if value in void_values else class_id for value in values}
        lacks_background = IGNORE_VALUE not in objects.values() and instance_ids.all()
        return _FileClasses(objects, {}, _NO_BACKGROUND_WARNING if lacks_background else None)

    def _find_majority_classes(self, instance_ids: NDArray, sample: Sample, path: str) -> _FileClasses:
        """Give each value the most frequent class of its pixels in the sample's semantic mask."""
        if not isinstance(sample.mask, str):
            raise FileError(path, "has no semantic mask that gives its objects' classes.", "Add the mask.")
        mask = self._dataset.read_mask_file(sample.mask)
        if not has_same_aspect_ratio(mask.shape, instance_ids.shape):
            problem = format_aspect_ratio_mismatch(instance_ids.shape, sample.mask, mask.shape)
            raise FileError(path, problem, "Export both from the same image.")
        pairs = instance_ids.astype(np.uint32) << 16 | resize_nearest(mask, instance_ids.shape)
        run_pairs, run_lengths = encode_runs(pairs)
        unique_pairs, pair_indices = np.unique(run_pairs, return_inverse=True)
        counts_by_value: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for pair, pixel_count in zip(unique_pairs.tolist(), np.bincount(pair_indices, run_lengths), strict=True):
            value, class_id = divmod(pair, 2**16)
            if value and not self._is_void(class_id):
                counts_by_value[value][class_id] = int(pixel_count)
        objects = {value: counts.most_common(1)[0][0] for value, counts in counts_by_value.items()}
        has_mixed_object = any(
            counts[objects[value]] < _MIN_MAJORITY_FRACTION * counts.total()
            for value, counts in counts_by_value.items()
        )
        return _FileClasses(objects, {}, _MIXED_OBJECT_WARNING if has_mixed_object else None)

    def _is_void(self, class_id: int) -> bool:
        return class_id in (IGNORE_VALUE, self._void)


def _list_values(instance_ids: NDArray) -> list[int]:
    """Return the distinct values above 0."""
    run_values, _ = encode_runs(instance_ids)
    return [value for value in np.unique(run_values).tolist() if value]

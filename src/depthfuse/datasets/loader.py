"""Opens a dataset of any supported layout, without decoding its images, and resolves split names."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path

from depthfuse.datasets.builtin.b3do import open_b3do
from depthfuse.datasets.builtin.bop import open_bop
from depthfuse.datasets.builtin.cityscapes import open_cityscapes
from depthfuse.datasets.builtin.make3d import open_make3d
from depthfuse.datasets.builtin.nyuv2 import LABELED_FILE_NAME, open_nyuv2
from depthfuse.datasets.builtin.sbd import open_sbd
from depthfuse.datasets.builtin.sunrgbd import open_sunrgbd
from depthfuse.datasets.class_merging import list_class_names, merge_classes, parse_merged_names, require_known_names
from depthfuse.datasets.config import DatasetConfigFile, DatasetReadOptions, Void, find_config
from depthfuse.datasets.dataset import DEFAULT_VOID, UNSPLIT, Dataset, Sample
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.discovery.directory_dataset import open_directory_dataset
from depthfuse.errors import DepthfuseError, FileError
from depthfuse.io.calibration import Calibration, read_calibration
from depthfuse.io.dataset_files import read_configured_calibration
from depthfuse.io.directory_scan import Directory, parse_name, parse_standard_split, scan_directories
from depthfuse.io.files import PathLike
from depthfuse.io.output_lock import ARGUMENTS_FILE, UNFINISHED_DIRECTORY
from depthfuse.io.white_level import sample_sequence

# A reader returns None if the directories are not in its layout.
DatasetReader = Callable[[list[Directory], DatasetConfigFile, DatasetReadOptions, Diagnostics], Dataset | None]

# Published datasets whose own files define the splits, the classes and the depth.
_FIXED_LAYOUT_READERS: tuple[DatasetReader, ...] = (open_cityscapes, open_nyuv2, open_sunrgbd, open_make3d)
# Published datasets whose splits or directories dataset.yaml can configure.
_DIRECTORY_LAYOUT_READERS: tuple[DatasetReader, ...] = (open_bop, open_sbd, open_b3do)

# Entries that do not count when testing whether a directory only wraps another one.
_IGNORED_NAMES = ("__MACOSX", "runs")
_IGNORED_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".md", ".pdf", ".db", ".ini")


def open_dataset(data: PathLike, options: DatasetReadOptions, diagnostics: Diagnostics) -> Dataset:
    """Return all splits of the dataset at `data`. Recoverable errors are added to `diagnostics`; others are raised."""
    if options.void is not None and not 0 <= options.void <= 65535:
        raise DepthfuseError(f"--void {options.void} is out of range. Give a mask value from 0 to 65535.")
    root, config_file = find_config(_skip_wrapper_directories(Path(data)))
    if (root / UNFINISHED_DIRECTORY / ARGUMENTS_FILE).exists():
        fix = "Repeat that command with --resume."
        raise FileError(root, "is the output of a command that has not finished, so it is incomplete.", fix)
    directories = scan_directories(root)
    dataset = _open_layout(directories, config_file, options, diagnostics)
    if options.is_legacy_run:  # 0.7.0 had no task instance
        dataset = dataset.select_tasks(("segment", "detect"))
    if (camera := _read_explicit_calibration(config_file, options)) is not None:
        dataset = dataset.with_samples(_replace_camera(sample, camera) for sample in dataset.samples)
    dataset = replace(
        dataset,
        depth_format=config_file.resolve_depth_format(options.depth_format, dataset.depth_format),
        modality=config_file.resolve_modality(options),
        is_partially_annotated=config_file.config.partially_annotated,
        image_sample=tuple(sample.rgb for sample in sample_sequence(dataset.samples) if isinstance(sample.rgb, str)),
    )
    dataset = _apply_void(dataset, config_file.config.void if options.void is None else options.void)
    return _apply_merge(dataset, directories, config_file, options, diagnostics)


def parse_split_names(text: str) -> tuple[str, ...] | None:
    """Return the splits in a text such as "train+valid", and their standard names, such as val. None means all."""
    names = [name.strip() for name in text.split("+")]
    if UNSPLIT in names:
        return None
    standard_names = filter(None, map(parse_standard_split, names))
    return tuple(dict.fromkeys([*names, *standard_names]))


def resolve_splits(dataset: Dataset, text: str, available_splits: Collection[str] | None = None) -> list[str]:
    """Return the splits that `text` names, out of `available_splits` or else those of `dataset`."""
    if available_splits is None:
        available_splits = dataset.splits
    splits: list[str] = []
    for name in map(str.strip, text.split("+")):
        standard_name = parse_standard_split(name)
        if name in available_splits:
            splits.append(name)
        elif standard_name and standard_name in available_splits:
            splits.append(standard_name)
        elif name == UNSPLIT:
            splits.extend(available_splits)
        else:
            raise FileError(dataset.root, f"has no split {name!r}.", f"Choose from: {', '.join(available_splits)}.")
    return list(dict.fromkeys(splits))


def _skip_wrapper_directories(path: Path) -> Path:
    """Descend through directories that contain only one subdirectory, as extracting an archive creates them."""
    if path.name == LABELED_FILE_NAME and path.is_file():
        return path.parent
    while path.is_dir():
        entries = list(_list_relevant_entries(path))
        if len(entries) != 1 or not entries[0].is_dir():
            break
        name = parse_name(entries[0].name)
        # A directory such as images or train2017 is a part of the dataset, and not its root.
        if (name.kind or name.split) and not name.remainder.strip("0123456789"):
            break
        path = entries[0]
    return path


def _list_relevant_entries(directory: Path) -> Iterable[Path]:
    """Yield the entries of `directory`, except for hidden ones, `_IGNORED_NAMES` and `_IGNORED_SUFFIXES`."""
    for entry in directory.iterdir():
        if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
            continue
        if entry.is_dir() or entry.suffix.lower() not in _IGNORED_SUFFIXES:
            yield entry


def _open_layout(
    directories: list[Directory], config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset:
    """Return the dataset from the first reader that recognizes the layout, or else from the generic reader."""
    if not (config_file.config.images or config_file.config.annotations):
        for reader in _FIXED_LAYOUT_READERS:
            if dataset := reader(directories, config_file, options, diagnostics):
                return _configure_fixed_layout(dataset, config_file, options, diagnostics)
    for reader in _DIRECTORY_LAYOUT_READERS:
        if dataset := reader(directories, config_file, options, diagnostics):
            return dataset
    return open_directory_dataset(directories, config_file, options, diagnostics)


def _configure_fixed_layout(
    dataset: Dataset, config_file: DatasetConfigFile, options: DatasetReadOptions, diagnostics: Diagnostics
) -> Dataset:
    """Apply `depth: none`, and reject the keys of dataset.yaml that a fixed layout does not support."""
    for key in ("train", "val", "test", "classes", "depth", "depth_scale", "masks_dir", "label_mapping", "instances"):
        if getattr(config_file.config, key):
            problem = f"sets `{key}`, which the files of {dataset.layout} define."
            diagnostics.add_error(config_file.path, problem, "Remove it.")
    modality = config_file.resolve_modality(options)
    if modality != "depth":
        fix = "Remove it, or arrange the files in directories such as images/ and masks/."
        raise FileError(config_file.path, f"sets `{modality}`, which is not supported for {dataset.layout}.", fix)
    return dataset.without_depth() if config_file.config.depth == () else dataset


def _read_explicit_calibration(config_file: DatasetConfigFile, options: DatasetReadOptions) -> Calibration | None:
    """Return the calibration from --camera, else from dataset.yaml, else None."""
    if options.camera is not None:
        return read_calibration(options.camera)
    camera = config_file.config.camera
    return None if camera is None else read_configured_calibration(config_file.path, camera)


def _replace_camera(sample: Sample, calibration: Calibration) -> Sample:
    """Return `sample` with `calibration`. The depth unit of its own calibration remains, unless that states one."""
    if isinstance(sample.camera, Calibration) and sample.camera.depth_unit and not calibration.depth_unit:
        calibration = replace(calibration, depth_unit=sample.camera.depth_unit)
    return replace(sample, camera=calibration)


def _apply_merge(
    dataset: Dataset,
    directories: list[Directory],
    config_file: DatasetConfigFile,
    options: DatasetReadOptions,
    diagnostics: Diagnostics,
) -> Dataset:
    """Merge the classes that dataset.yaml groups. Raise FileError for a name that no split and no task has."""
    new_name_by_name = parse_merged_names(config_file)
    if not new_name_by_name:
        return dataset
    if not diagnostics.has_errors:  # otherwise, a class may be in a file that has already been reported
        if dataset.mask_classes is None and any(sample.mask for sample in dataset.samples):
            problem = "has `merge`, but the values of the masks have no names."
            raise FileError(config_file.path, problem, "List them, as in `classes: [background, apple, orange]`.")
        known_names = list_class_names(dataset)
        if not known_names.issuperset(new_name_by_name) and (options.splits is not None or options.tasks):
            all_options = replace(options, splits=None, tasks=(), extra_split_names=options.splits or ())
            known_names |= list_class_names(_open_layout(directories, config_file, all_options, Diagnostics()))
        require_known_names(new_name_by_name, known_names, config_file)
    if options.is_label_source:
        return replace(dataset, merged_names=new_name_by_name)
    return merge_classes(dataset, new_name_by_name)


def _apply_void(dataset: Dataset, void: Void | None) -> Dataset:
    """Set the mask value of unlabeled pixels. None selects DEFAULT_VOID, unless that is the id of a class."""
    mask_classes = dataset.mask_classes
    if void is None:
        is_class_id = any(category.id == DEFAULT_VOID for category in mask_classes or ())
        return replace(dataset, void=None if is_class_id else DEFAULT_VOID)
    if mask_classes is not None:
        mask_classes = tuple(category for category in mask_classes if category.id != void)
    return replace(dataset, mask_classes=mask_classes, void=None if void == "none" else void, is_void_explicit=True)

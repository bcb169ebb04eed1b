"""The arguments of `train` and `compare`."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated

from depthfuse.options.choices import (
    DEFAULT_RECIPE,
)
from depthfuse.options.groups import (
    DATA,
    LOADED_MODEL_HELP,
    RESUME,
    SPLIT,
    DatasetOptions,
    DepthSourceOptions,
    EstimatorOptions,
    OutputOptions,
    ProposalOptions,
    RuntimeOptions,
    SizeOptions,
    TrainSplitOptions,
)
from depthfuse.options.lazy_types import (
    Logger,
    ModelLike,
    PathLike,
)
from depthfuse.options.option import Option


@dataclass(frozen=True, kw_only=True)
class RunOptions(RuntimeOptions, OutputOptions, EstimatorOptions, SizeOptions, TrainSplitOptions, DatasetOptions):
    """The arguments that `train` and `compare` share."""

    epochs: Annotated[int | None, Option("The number of passes over the training frames.", "N", int)] = None
    settings: Annotated[
        Mapping[str, object] | None,
        Option("Overrides of recipe settings.", "KEY=VALUE", list[str], python_help="A mapping by key.", flag="--set"),
    ] = None
    seed: Annotated[int, Option("The random seed.", "N", int)] = 0
    resume: Annotated[bool, RESUME] = False
    given_names: frozenset[str] = field(default=frozenset(), compare=False)  # the options passed, except as None


@dataclass(frozen=True)
class TrainOptions(RunOptions, ProposalOptions, DepthSourceOptions):
    """The arguments of `train`."""

    data: Annotated[
        PathLike | Iterable[PathLike],
        Option(
            "The dataset's directory or YAML file. The task depth alone accepts several.",
            "DATA",
            list[Path],
            is_positional=True,
        ),
    ]
    _: KW_ONLY
    recipe: Annotated[str, Option("One of the recipes that `depthfuse recipes` lists.", "NAME")] = DEFAULT_RECIPE
    minutes: Annotated[float | None, Option("A time limit in minutes for the whole run.", "N", float)] = None
    init: Annotated[
        ModelLike | Iterable[ModelLike] | None,
        Option(
            "One or more models, or parts of them, to initialize the weights from.",
            "MODEL[:PART]",
            list[str],
            python_help=LOADED_MODEL_HELP,
            value_pattern=r"MODEL(:\w+)?",
        ),
    ] = None
    logger: Annotated[
        str | Logger | None,
        Option(
            "An experiment logger: tensorboard, csv, mlflow or wandb.", "NAME", python_help="Or a Lightning logger."
        ),
    ] = None


@dataclass(frozen=True)
class CompareOptions(RunOptions):
    """The arguments of `compare`."""

    data: Annotated[PathLike, DATA]
    _: KW_ONLY
    recipe: Annotated[
        str | Iterable[str] | None,
        Option(
            "One recipe to train with each depth source, or several to compare with the first. By default, fast.",
            "NAME[:SOURCE]",
            list[str],
            value_pattern="NAME:SOURCE",
        ),
    ] = None
    seeds: Annotated[int, Option("The number of random seeds to train each model with.", "N", int)] = 3
    split: Annotated[str, SPLIT] = "val"
    lighting: Annotated[
        str | Iterable[str] | None,
        Option(
            "The simulated lightings to score in addition to the original images: low, black or both, comma-separated.",
            "NAMES",
            list[str],
            value_pattern=r"((original|low|black),?)+",
        ),
    ] = None

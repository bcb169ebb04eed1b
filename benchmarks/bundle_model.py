"""Copies a trained model into the package, with the terms of its training data and with its graph."""

import argparse
from dataclasses import replace
from pathlib import Path

from depthfuse.config.model_config import WeightSource
from depthfuse.config.model_store import BUNDLED_DIRECTORY, find_model
from depthfuse.config.shareable_model import SHAREABLE_DIRECTORY
from depthfuse.onnx_graph.template_store import store_templates

RESEARCH_TERMS = "It was published for research. Ask its authors before you use these weights commercially."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run directory, whose name becomes that of the bundled model")
    parser.add_argument("--data", required=True, help="the name of the training data")
    parser.add_argument("--terms", default=RESEARCH_TERMS, help="the terms of the training data")
    parser.add_argument("--precision", choices=("fp32", "int8"), help="by default, the one that training selected")
    options = parser.parse_args()

    model = find_model(options.run / SHAREABLE_DIRECTORY)
    directory = BUNDLED_DIRECTORY / options.run.name
    model.copy_files(directory)
    source = WeightSource(model=directory.name, data=options.data, terms=options.terms)
    data = model.config.data | {"depth_unit": None}  # it says nothing about a user's camera
    bundled = replace(model, directory=directory).update_config(
        data=data, weight_sources=(source,), precision=options.precision or model.config.precision
    )
    bundled.write_config()
    store_templates(bundled)


if __name__ == "__main__":
    main()

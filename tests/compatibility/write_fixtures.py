"""Write `fixtures/VERSION/` with the installed release of depthfuse: `python write_fixtures.py`.

Run it once for each release, in an environment that has that release, timm and transformers. Never regenerate the
fixtures of a release with later code: `test_released_formats.py` would then compare that code with itself.

    datasets/, backbones/   synthetic training data and randomly initialized backbones
    models/, exports/       the output of `depthfuse.train` and `depthfuse.export`
    runs/                   training runs that SIGINT interrupted
    expected/               the release's predictions, and its results after resuming each run

Absolute paths in JSON files start with `ROOT_PLACEHOLDER`. Large files are stored with the suffix `.xz`.
"""

import argparse
import csv
import json
import lzma
import os
import shutil
import signal
import tempfile
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import timm
import torch
from lightning.pytorch.loggers import Logger
from PIL import Image
from safetensors.numpy import load_file
from skimage.data import stereo_motorcycle
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from transformers import Dinov2Config, Dinov2Model

import depthfuse

ROOT_PLACEHOLDER = "$FIXTURE_ROOT"
EXCLUDED_FILES = {"report.html", "filters.png", "lock"}
MIN_COMPRESSED_BYTES = 50_000
MAX_NONZERO_WEIGHTS = 2048  # per tensor; see `prune_during_training`
SAMPLES_PER_TENSOR = 16
CONFIDENCE_THRESHOLD = 0.01
MAX_RECORDED_BOXES = 10

IMAGE_WIDTH = 112
IMAGE_HEIGHT = 84
CLASS_NAMES = ["wall", "red box", "blue box"]
CATEGORIES = [{"id": 3, "name": "red box"}, {"id": 90, "name": "blue box"}]

VIT = {"backbone": "backbones/dinov2", "tokens": 48, "width": 24, "adapter_rank": 2, "batch_size": 4, "views": 2}
CNN = {"backbone": "backbones/efficientnet", "batch_size": 4, "learning_rate": 5e-3, "backbone_learning_rate": 3e-3}
SCHNEIDER = CNN | {"schedule": "linear", "pretrain": False, "steps": 80}
CAO = CNN | {"schedule": "linear", "optimiser": "muon", "width": 16, "steps": 80}
CAO_DCNF = CAO | {"superpixels": 40, "dilations": "1,2", "views": 2}
CAO_RCNN = CAO | {"proposals": 30, "crop": 64, "regions": 8, "tune": "both", "steps": 40}
CAO_DETECTOR = CAO | {"proposals": 30, "training_proposals": 100, "anchor_size": 24, "regions": 16, "tune_from": 1}
CAO_SEGMENTER = CAO | {"kernel": 1, "upsampling": "bilinear", "dropout": 0.1}
# The learning rate drops after steps 15 and 30.
SGD_WITH_DROPS = {"optimiser": "sgd", "learning_rate": 0.03, "schedule": "drops", "drop_every": 1, "steps": 32}

RGB_INPUT = {"rgb": "datasets/rgbd/images/val/0.png"}
RGBD_INPUT = RGB_INPUT | {"depth": "datasets/rgbd/depth/val/0.png", "depth_unit": "mm"}
RGBD_DATA = {"data": "datasets/rgbd", "depth_unit": "mm"}

# Name: the arguments of `train`, and those of `Model.predict`.
MODELS = {
    "vit-rgbd": (RGBD_DATA | {"settings": VIT | {"steps": 150, "tuned_blocks": 1}}, RGBD_INPUT),
    "vit-detection": ({"data": "datasets/rgb", "task": "detect", "settings": VIT | {"steps": 150}}, RGB_INPUT),
    "vit-external-depth": (
        {
            "data": "datasets/rgb",
            "task": "segment",
            "estimator": "datasets/inverse-depth:inverse",
            "settings": VIT | {"steps": 80},
        },
        RGB_INPUT | {"estimate": "datasets/inverse-depth/val/0.png"},
    ),
    "schneider-fcn": (RGBD_DATA | {"recipe": "schneider-nin1", "settings": SCHNEIDER}, RGBD_INPUT),
    "schneider-ssd": (RGBD_DATA | {"recipe": "schneider-ssd", "settings": SCHNEIDER}, RGBD_INPUT),
    "schneider-infrared": (
        {"data": "datasets/infrared", "recipe": "schneider-late", "settings": SCHNEIDER | {"modality": "infrared"}},
        RGB_INPUT | {"extra": "datasets/infrared/infrared/val/0.png"},
    ),
    "cao-dcnf": (RGBD_DATA | {"recipe": "cao-dcnf", "settings": CAO_DCNF}, RGB_INPUT),
    "cao-rcnn": (RGBD_DATA | {"recipe": "cao-rcnn", "settings": CAO_RCNN}, RGBD_INPUT),
    "cao-fast-rcnn": (RGBD_DATA | {"recipe": "cao-fast-rcnn", "settings": CAO_DETECTOR}, RGBD_INPUT),
    # On the validation images, overlapping proposals have equal scores, and backends break the tie in NMS differently.
    "cao-faster-rcnn": (
        RGBD_DATA | {"recipe": "cao-faster-rcnn", "settings": CAO_DETECTOR},
        RGBD_INPUT | {"rgb": "datasets/rgbd/images/train/0.png", "depth": "datasets/rgbd/depth/train/0.png"},
    ),
    "cao-concat": (RGBD_DATA | {"recipe": "cao-concat", "settings": CAO_SEGMENTER}, RGBD_INPUT),
    "cao-multitask": (RGBD_DATA | {"recipe": "cao-multitask", "settings": CAO_SEGMENTER}, RGB_INPUT),
}
EXPORTED_MODEL = "vit-rgbd"
BUNDLED_MODELS = ("indoor-realtime", "indoor", "indoor-accurate")

# Name: the arguments of `train`, and the step of the last stage that receives SIGINT. One more step completes.
RUNS = {
    "vit-rgbd": (RGBD_DATA | {"settings": VIT | {"steps": 28, "tuned_blocks": 1}}, 20),
    # The checkpoint omits the frozen adapters and depth head, which are loaded from the bundled `indoor` on resume.
    "vit-bundled-estimator": (
        {
            "data": "datasets/rgb",
            "task": "segment",
            "settings": {"tokens": 12, "batch_size": 4, "views": 1, "steps": 16},
        },
        10,
    ),
    # The validation score is constant, so the best check is at step 100, the learning rate drops at step 300, and
    # training converges at step 500. The checkpoint has one drop, and one check without improvement since then.
    "schneider-plateau": (
        {
            "data": "datasets/constant-score",
            "depth_unit": "mm",
            "recipe": "schneider-nin1",
            "settings": CNN | {"schedule": "plateau", "patience": 2},
        },
        480,
    ),
    "cao-concat-sgd": (RGBD_DATA | {"recipe": "cao-concat", "settings": CAO_SEGMENTER | SGD_WITH_DROPS}, 20),
    "cao-dcnf-sgd": (RGBD_DATA | {"recipe": "cao-dcnf", "settings": CAO_DCNF | SGD_WITH_DROPS}, 20),
}


def generate_scene(seed):
    """Return the modalities of a wall with two boxes by directory name, and the boxes as COCO annotations."""
    rng = np.random.default_rng(seed)
    image = rng.integers(100, 140, (IMAGE_HEIGHT // 4, IMAGE_WIDTH // 4, 1), dtype=np.uint8)
    image = image.repeat(4, axis=0).repeat(4, axis=1).repeat(3, axis=2)
    mask = np.zeros((IMAGE_HEIGHT, IMAGE_WIDTH), np.uint8)
    annotations = []
    for index, half in enumerate(rng.permutation(2)):
        width = int(rng.integers(IMAGE_WIDTH // 4, IMAGE_WIDTH // 2 - 4))
        height = int(rng.integers(IMAGE_HEIGHT // 3, 2 * IMAGE_HEIGHT // 3))
        x = int(half * IMAGE_WIDTH // 2 + rng.integers(IMAGE_WIDTH // 2 - width))
        y = int(rng.integers(IMAGE_HEIGHT - height))
        mask[y : y + height, x : x + width] = index + 1
        image[y : y + height, x : x + width] = [(220, 30, 30), (30, 30, 220)][index]
        annotations.append({"category_id": CATEGORIES[index]["id"], "bbox": [x, y, width, height]})
    depth_mm = np.array([4000, 2500, 1000], np.uint16)[mask] + 3 * np.arange(IMAGE_WIDTH, dtype=np.uint16)
    infrared = np.array([40, 120, 220], np.uint8)[mask]
    return {"images": image, "masks": mask, "depth": depth_mm, "infrared": infrared}, annotations


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, optimize=True)


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document) + "\n")


def write_dataset(root, modalities, *, with_boxes):
    for split, image_count, first_seed in (("train", 8, 0), ("val", 2, 1000)):
        coco = {"images": [], "annotations": [], "categories": CATEGORIES}
        for index in range(image_count):
            arrays, annotations = generate_scene(first_seed + index)
            file_name = f"{index}.png"
            for modality in modalities:
                save_image(root / modality / split / file_name, arrays[modality])
            coco["images"].append({"id": index, "file_name": file_name, "width": IMAGE_WIDTH, "height": IMAGE_HEIGHT})
            coco["annotations"] += [{"image_id": index, **annotation} for annotation in annotations]
        if with_boxes:
            write_json(root / "annotations" / f"{split}.json", coco)
    (root / "classes.txt").write_text("\n".join(CLASS_NAMES) + "\n")


def write_datasets():
    write_dataset(Path("datasets/rgbd"), ("images", "masks", "depth"), with_boxes=True)
    write_dataset(Path("datasets/rgb"), ("images", "masks"), with_boxes=True)
    write_dataset(Path("datasets/infrared"), ("images", "masks", "infrared"), with_boxes=False)
    Path("datasets/infrared/dataset.yaml").write_text("infrared: infrared\n")

    for path in Path("datasets/rgbd/depth").glob("*/*.png"):
        inverse_depth = (255_000 / np.array(Image.open(path))).astype(np.uint8)
        save_image(Path("datasets/inverse-depth", path.parent.name, path.name), inverse_depth)

    # The validation masks contain only a class that the training masks lack, so the mIoU is 0 on every CPU.
    root = Path("datasets/constant-score")
    write_dataset(root, ("images", "masks", "depth"), with_boxes=False)
    (root / "classes.txt").write_text("\n".join([*CLASS_NAMES, "unseen"]) + "\n")
    for path in root.glob("masks/val/*.png"):
        save_image(path, np.full((IMAGE_HEIGHT, IMAGE_WIDTH), len(CLASS_NAMES), np.uint8))


def write_backbones():
    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=140, patch_size=14)
    dinov2 = Dinov2Model(config)
    for name, parameter in dinov2.named_parameters():
        if name.startswith("encoder.") and parameter.ndim == 1:  # constant biases and scales would hide a swapped key
            parameter.data += 0.1 * torch.randn_like(parameter)
    dinov2.save_pretrained("backbones/dinov2")
    efficientnet = timm.create_model("test_efficientnet", num_classes=0)
    timm.models.save_for_hf(efficientnet, "backbones/efficientnet", safe_serialization=True)


@contextmanager
def prune_during_training():
    """Keep about `MAX_NONZERO_WEIGHTS` elements of each trained tensor and of its gradient, and zero the others.

    Some layers have a fixed width: a dense SSD head takes 4 MB, and a checkpoint at the width of `indoor` 7 MB. The
    release writes sparse tensors in the same format, and they compress well. Resuming does not prune.
    """
    masks = {}

    def create_masks(optimizer, *_):
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in masks or not parameter.requires_grad or parameter.numel() <= MAX_NONZERO_WEIGHTS:
                    continue
                # Block diagonal, so that every input channel and every output channel stays connected.
                row_count, column_count = parameter.shape[:2]
                block_count = min(row_count, column_count, -(-parameter.numel() // MAX_NONZERO_WEIGHTS))
                row_blocks = torch.arange(row_count) * block_count // row_count
                column_blocks = torch.arange(column_count) * block_count // column_count
                mask = row_blocks[:, None] != column_blocks
                masks[parameter] = mask.reshape(*mask.shape, *[1] * (parameter.ndim - 2))
                parameter.data.masked_fill_(masks[parameter], 0).mul_(block_count**0.5)  # keeps the output variance
                parameter.register_hook(lambda gradient, mask=masks[parameter]: gradient.masked_fill(mask, 0))

    def apply_masks(*_):
        for parameter, mask in masks.items():
            parameter.data.masked_fill_(mask, 0)

    with register_optimizer_step_pre_hook(create_masks), register_optimizer_step_post_hook(apply_masks):
        yield


class InterruptingLogger(Logger):
    """Raise SIGINT when the last stage logs `interrupt_step`, which must be a multiple of 10."""

    name = "interrupting"
    version = 0

    def __init__(self, interrupt_step):
        super().__init__()
        self.interrupt_step = interrupt_step

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        if "train/loss" in metrics and step == self.interrupt_step:
            signal.raise_signal(signal.SIGINT)


def train_model(arguments, output_directory, **options):
    return depthfuse.train(**arguments, out=output_directory, device="cpu", threads=1, **options)


def record_prediction(model_name, inputs, path, stride=1):
    """Save the float32 prediction: every `stride`-th pixel of the mask and the depth, and the highest-scoring boxes."""
    model = depthfuse.load(model_name, device="cpu", threads=1, precision="fp32")
    prediction = model.predict(**inputs, conf=CONFIDENCE_THRESHOLD)
    arrays = {"stride": stride, "confidence_threshold": CONFIDENCE_THRESHOLD}
    if prediction.mask is not None:
        if len(np.unique(prediction.mask)) < 2:
            raise RuntimeError(f"{model_name} predicts a constant mask, which tests nothing. Increase its steps.")
        arrays["mask"] = prediction.mask[::stride, ::stride].astype(np.uint8)
        arrays["mask_classes"] = prediction.mask_classes
    if prediction.depth_source == "estimated":
        arrays["depth"] = prediction.depth[:: 2 * stride, :: 2 * stride]
    if prediction.objects is not None:
        if not prediction.objects:
            raise RuntimeError(f"{model_name} detects nothing at conf={CONFIDENCE_THRESHOLD}. Increase its steps.")
        objects = sorted(prediction.objects, key=lambda item: -item.score)[:MAX_RECORDED_BOXES]
        arrays["labels"] = [item.label for item in objects]
        arrays["class_ids"] = [item.class_id for item in objects]
        arrays["scores"] = [item.score for item in objects]
        arrays["boxes"] = [item.box for item in objects]
        arrays["distances_m"] = np.array([item.distance_m for item in objects], float)  # None becomes NaN
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **arrays)


def write_models():
    cases = {}
    for name, (arguments, inputs) in MODELS.items():
        with prune_during_training():
            train_model(arguments, f"models/{name}")
        cases[name] = {"model": f"models/{name}", "inputs": inputs}
    for earlier_stage in Path("models").glob("*/proposals"):  # prediction does not read it
        shutil.rmtree(earlier_stage)
    exported = depthfuse.export(Path("models", EXPORTED_MODEL), out=f"exports/{EXPORTED_MODEL}")["file"]
    cases["export"] = {"model": exported, "inputs": RGBD_INPUT}
    for name in (EXPORTED_MODEL, "export"):
        cases[f"{name}-without-depth"] = cases[name] | {"inputs": RGB_INPUT}
    for name, case in cases.items():
        record_prediction(Path(case["model"]), case["inputs"], Path(f"expected/predictions/{name}.npz"))
    write_json(Path("expected/predictions.json"), cases)


def record_bundled_predictions():
    image = stereo_motorcycle()[0]
    for name in BUNDLED_MODELS:
        record_prediction(name, {"rgb": image}, Path(f"expected/bundled/{name}-without-depth.npz"), stride=4)


def record_resumed_run(name, data):
    """Resume a copy of the run, and save its history, its training record and a sample of each weight tensor."""
    directory = shutil.copytree(Path("runs", name), Path("resumed", name))
    training = train_model({"data": data}, directory, resume=True)["training"]
    with (directory / "history.csv").open(newline="") as file:
        history = [{column: float(value) for column, value in row.items()} for row in csv.DictReader(file)]
    record = {key: training[key] for key in ("steps", "steps_done", "loss", "checks", "mode") if key in training}
    write_json(Path(f"expected/runs/{name}.json"), {"data": data, "training": record, "history": history})

    weights = dict(sorted(load_file(directory / "model.safetensors").items()))
    rng = np.random.default_rng(0)
    indices = [rng.integers(tensor.size, size=SAMPLES_PER_TENSOR, dtype=np.int32) for tensor in weights.values()]
    samples = [tensor.ravel()[index] for tensor, index in zip(weights.values(), indices, strict=True)]
    np.savez_compressed(
        f"expected/runs/{name}.npz",
        names=list(weights),
        norms=[np.linalg.norm(tensor.astype(float)) for tensor in weights.values()],
        indices=indices,
        samples=np.array(samples, np.float32),
    )
    shutil.rmtree("resumed")


def write_runs():
    for name, (arguments, interrupt_step) in RUNS.items():
        with prune_during_training(), suppress(KeyboardInterrupt):
            train_model(arguments, f"runs/{name}", logger=InterruptingLogger(interrupt_step))
        if not Path("runs", name, "unfinished/stage.safetensors").exists():
            raise RuntimeError(f"Run {name} has no checkpoint: it did not stop after step {interrupt_step}.")
        record_resumed_run(name, arguments["data"])


def store_fixtures(source_directory, output_directory):
    """Copy the files, with `ROOT_PLACEHOLDER` for `source_directory` in JSON files, and compress the large ones."""
    for source in source_directory.rglob("*"):
        if source.is_dir() or source.name in EXCLUDED_FILES:
            continue
        content = source.read_bytes()
        if source.suffix == ".json":
            content = content.replace(bytes(source_directory), ROOT_PLACEHOLDER.encode())
        for directory in (source_directory.parent, Path(depthfuse.__file__).parent):
            if bytes(directory) in content:
                raise RuntimeError(f"{source} contains the absolute path {directory}.")
        target = output_directory / source.relative_to(source_directory)
        if len(content) >= MIN_COMPRESSED_BYTES:
            content = lzma.compress(content)
            target = target.with_name(f"{target.name}.xz")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_directory = Path(__file__).parent / "fixtures" / depthfuse.__version__
    parser.add_argument("output_directory", nargs="?", type=Path, default=default_directory)
    output_directory = parser.parse_args().output_directory.resolve()
    if output_directory.exists():
        parser.error(f"output_directory {output_directory} already exists.")

    # Training uses bfloat16 where the CPU reports it, and the expected values must be those of float32.
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_bf16": False}
    with tempfile.TemporaryDirectory() as temporary, patch("torch.cpu.get_capabilities", return_value=capabilities):
        os.environ["DEPTHFUSE_CACHE"] = str(Path(temporary, "cache"))
        os.environ.pop("DEPTHFUSE_BACKBONE", None)
        working_directory = Path(temporary, "fixtures").resolve()
        working_directory.mkdir()
        with chdir(working_directory):
            write_datasets()
            write_backbones()
            write_models()
            write_runs()
            record_bundled_predictions()
        store_fixtures(working_directory, output_directory)


if __name__ == "__main__":
    main()

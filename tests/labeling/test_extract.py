"""`extract` writes a dataset that has the source's frames, depth and camera, and that the other commands accept."""

import json
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from bag_writers import START_NS, write_rgbd_recording
from PIL import Image
from scenes import generate_scene, load_image, save_image

import depthfuse
from depthfuse import Camera, DepthfuseError
from depthfuse.datasets.config import DatasetReadOptions
from depthfuse.datasets.diagnostics import Diagnostics
from depthfuse.datasets.loader import open_dataset
from depthfuse.inference.depth_estimate import DepthEstimate
from depthfuse.inference.depth_unit_check import UnitEvidence

SCENES = [generate_scene(seed) for seed in range(6)]
CAMERA = Camera(100, 100, 55.5, 41.5, 112, 84, distortion=(0.1, -0.05, 0.001, 0.002, 0.01))


def write_directory(name="room", scenes=SCENES):
    for index, scene in enumerate(scenes):
        save_image(Path(name, "rgb", f"{index}.png"), scene.rgb)
        save_image(Path(name, "depth", f"{index}.png"), scene.depth_mm)
    return Path(name)


def write_one_frame(depth):
    save_image(Path("room/rgb/0.png"), SCENES[0].rgb)
    Path("room/depth").mkdir()
    np.save("room/depth/0.npy", depth)
    return "room"


def write_video(path):
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", rate=1, width=112, height=84, pix_fmt="bgr0")
        for scene in SCENES:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene.rgb, "rgb24")))
        container.mux(stream.encode())
    return Path(path)


def write_recording(path="run.bag"):
    return write_rgbd_recording(Path(path), [(scene.rgb, scene.depth_mm) for scene in SCENES], CAMERA)


def open_output(directory="out"):
    return open_dataset(directory, DatasetReadOptions(), Diagnostics())


def read_first_frame():
    dataset = open_output()
    return dataset.read(dataset.samples[0])


def read_records():
    return [json.loads(line) for line in Path("out/frames.jsonl").read_text().splitlines()]


def read_settings():
    return yaml.safe_load(Path("out/dataset.yaml").read_text())


@pytest.mark.parametrize("name", ["run.bag", "run.mcap", "depth_mask.bag"])
def test_check_accepts_an_extracted_recording(name):
    depthfuse.extract(write_recording(name), depth_unit="mm", out="out")
    report = depthfuse.check("out")
    assert (report["ok"], report["frames"], report["depth"]["assumed"]) == (True, 6, False)


def test_recording_keeps_its_depth():
    depthfuse.extract(write_recording(), depth_unit="mm", out="out")
    np.testing.assert_array_equal(load_image("out/depth/run_000003.png"), SCENES[3].depth_mm)


def test_recording_keeps_its_camera_with_the_distortion():
    depthfuse.extract(write_recording(), depth_unit="mm", out="out")
    assert read_first_frame().camera == CAMERA


def test_record_has_the_origin_of_a_frame():
    depthfuse.extract(write_recording(), depth_unit="mm", out="out")
    assert read_records()[2] == {
        "image": "images/run_000002.jpg",
        "depth": "depth/run_000002.png",
        "source": "run.bag",
        "frame": 2,
        "time_s": 0.2,
        "stamp_ns": START_NS + 200_000_000,
    }


@pytest.mark.parametrize("name", ["recording.bag", "recording.db3"])
def test_check_accepts_a_realsense_recording(real_data, name):
    depthfuse.extract(real_data / "formats/realsense_bag" / name, out="out")
    assert depthfuse.check("out")["depth"]["median_m"] == pytest.approx(1.471, rel=0.1)


def test_check_accepts_a_video_without_depth():
    depthfuse.extract(write_video("clip.mkv"), out="out")
    assert depthfuse.check("out")["verdict"].startswith("Ready to annotate: 0 errors")


def test_recording_with_only_depth_is_ready_to_annotate():
    depthfuse.extract(write_recording(), depth_unit="mm", out="out")
    assert depthfuse.check("out")["verdict"].startswith("Ready to annotate")


def test_train_rejects_a_video_without_annotations():
    depthfuse.extract(write_video("clip.mkv"), out="out")
    with pytest.raises(DepthfuseError, match="has no annotations or depth"):
        depthfuse.train("out")


@pytest.mark.parametrize(
    ("unit", "step_m", "values"),
    [
        ("0.25mm", 0.00025, np.arange(4001, 4001 + 84 * 112, dtype=np.uint16)),
        ("1/256m", 1 / 256, np.arange(20_001, 20_001 + 84 * 112, dtype=np.uint16)),
        ("mm", 0.001, np.arange(100_001, 100_001 + 84 * 112, dtype=np.uint32)),
        ("m", 1, np.linspace(0.30001, 120, 84 * 112, dtype=np.float32)),
    ],
)
def test_depth_keeps_its_resolution_and_its_range(unit, step_m, values):
    depthfuse.extract(write_one_frame(values.reshape(84, 112)), depth_unit=unit, out="out")
    np.testing.assert_allclose(read_first_frame().depth_m.ravel(), values * step_m, rtol=1e-6)


def test_disparity_is_converted_to_meters():
    camera = {"fx": 100, "fy": 100, "cx": 55.5, "cy": 41.5, "baseline_m": 0.1}
    source = write_one_frame(np.full((84, 112), 3, np.float32))
    depthfuse.extract(source, depth_unit="disparity", camera=camera, out="out")
    np.testing.assert_allclose(read_first_frame().depth_m, 100 * 0.1 / 3, rtol=1e-6)


def test_depth_limit_is_a_setting_and_removes_no_value():
    depthfuse.extract(write_directory(), depth_unit="mm", max_depth=3, out="out")
    assert (load_image("out/depth/room_0.png").max(), read_first_frame().depth_m.max()) == (4000, 2.5)


@pytest.mark.usefixtures("unreliable_reference")
def test_unconfirmed_unit_is_rejected_and_nothing_is_written():
    with pytest.raises(DepthfuseError, match="without a stated unit"):
        depthfuse.extract(write_directory(), out="out")
    assert not Path("out").exists()


def test_confirmed_unit_is_stated(monkeypatch):
    def examine_frame(_, frame):
        return UnitEvidence.from_frame(frame, DepthEstimate(frame.depth_m, domain_distance=0.5))

    monkeypatch.setattr("depthfuse.inference.depth_validation.ReferenceEstimator.examine", examine_frame)
    depthfuse.extract(write_directory(), out="out")
    assert read_settings()["depth_unit"] == "mm"


def test_alignment_that_cannot_be_tested_is_not_stated():
    scene = SCENES[0]._replace(rgb=np.full((84, 112, 3), 120, np.uint8))
    depthfuse.extract(write_directory(scenes=[scene]), depth_unit="mm", out="out")
    assert "aligned" not in read_settings()


def test_misaligned_depth_is_rejected(real_data):
    depth = load_image(real_data / "formats/tum/depth.png")
    scene = SCENES[0]._replace(
        rgb=load_image(real_data / "formats/tum/rgb.png")[80:400, 107:533], depth_mm=depth[::2, ::2].copy()
    )
    with pytest.raises(DepthfuseError, match="not aligned"):
        depthfuse.extract(write_directory(scenes=[scene]), depth_unit="1/5000m", out="out")


def test_camera_file_of_a_directory_is_used():
    source = write_directory()
    (source / "camera.json").write_text('{"fx": 90, "fy": 91, "cx": 55, "cy": 42, "width": 112, "height": 84}')
    depthfuse.extract(source, depth_unit="mm", out="out")
    assert read_first_frame().camera == Camera(90, 91, 55, 42, 112, 84)


def test_upright_image_is_copied():
    depthfuse.extract(write_directory(), depth_unit="mm", out="out")
    assert Path("out/images/room_1.png").read_bytes() == Path("room/rgb/1.png").read_bytes()


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image(Path("photos/a.jpg"), SCENES[0].rgb, exif=exif)
    depthfuse.extract("photos", out="out")
    assert load_image("out/images/photos_a.jpg").shape == (112, 84, 3)


def test_depth_source_none_omits_the_depth():
    assert depthfuse.extract(write_directory(), depth_source="none", out="out")["with_depth"] == 0


def test_invalid_image_is_skipped_and_reported():
    source = write_directory()
    (source / "rgb/0.png").write_bytes(b"")
    report = depthfuse.extract(source, depth_unit="mm", out="out")
    assert (report["frames"], [Path(error["image"]).name for error in report["errors"]]) == (5, ["0.png"])


@pytest.mark.parametrize(("write_source", "name"), [(write_video, "clip.mkv"), (write_recording, "run.bag")])
def test_truncated_source_gives_its_frames_and_exit_code_2(run_command, write_source, name):
    path = write_source(name)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    result = run_command("extract", path, "--depth-unit", "mm", "--out", "out")
    assert (result.exit_code, depthfuse.check("out")["frames"]) == (2, 4)


def test_extractions_in_subdirectories_form_one_dataset():
    for name in ("left", "right"):
        depthfuse.extract(write_recording(f"{name}.bag"), depth_unit="mm", out=f"out/{name}")
    report = depthfuse.check("out")
    assert (report["ok"], report["frames"]) == (True, 12)


def write_coco_export(names):
    images = [{"id": index, "file_name": name, "width": 112, "height": 84} for index, name in enumerate(names)]
    boxes = [{"id": index + 1, "image_id": index, "category_id": 1, "bbox": [5, 5, 30, 30]} for index in range(4)]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cup"}]}
    Path("out/annotations").mkdir()
    Path("out/annotations/instances_default.json").write_text(json.dumps(document))


def write_cvat_export(names):
    box = '<box label="cup" xtl="5" ytl="5" xbr="35" ybr="35"/>'
    images = [
        f'<image id="{index}" name="{name}" width="112" height="84">{box if index < 4 else ""}</image>'
        for index, name in enumerate(names)
    ]
    Path("out/annotations.xml").write_text(f"<annotations><version>1.1</version>{''.join(images)}</annotations>")


def write_yolo_export(names):
    Path("out/obj_train_data").mkdir()
    Path("out/obj.names").write_text("cup\n")
    Path("out/train.txt").write_text("".join(f"data/obj_train_data/{name}\n" for name in names))
    for index, name in enumerate(names):
        Path("out/obj_train_data", name).with_suffix(".txt").write_text("0 0.2 0.2 0.3 0.3\n" if index < 4 else "")


@pytest.mark.parametrize("write_export", [write_coco_export, write_cvat_export, write_yolo_export])
def test_frames_without_shapes_in_an_export_are_unannotated(write_export):
    depthfuse.extract(write_recording(), depth_unit="mm", out="out")
    write_export(sorted(path.name for path in Path("out/images").iterdir()))
    report = depthfuse.check("out")
    assert (report["ok"], sum(split["with_boxes"] for split in report["splits"].values())) == (True, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": "webcam:0"}, "is a webcam"),
        ({"source": "room", "out": "room/selection"}, "is inside the input"),
        ({"source": "."}, "is inside the input"),
        ({"source": "room", "frames": 0}, "out of range"),
        ({"source": "room", "frames": 2001}, "exceeds the limit"),
        ({"source": "room", "model": "indoor"}, "affects only which frames"),
        ({"source": "missing.bag"}, "does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    write_directory()
    with pytest.raises(DepthfuseError, match=message):
        depthfuse.extract(**arguments)

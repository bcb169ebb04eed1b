"""Graph templates: what they hold, and when a stored one is used, traced again or refused."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file
from scenes import generate_scene

import depthfuse
from depthfuse import DepthfuseError
from depthfuse.config.model_store import find_model, get_bundled_names
from depthfuse.inference.backends import build_graph_inputs
from depthfuse.inference.backends.onnx_runtime import load_cpu_graph
from depthfuse.inference.backends.pytorch import PytorchBackend
from depthfuse.onnx_graph.template import iterate_messages, read_template
from depthfuse.onnx_graph.template_builder import build_template
from depthfuse.onnx_graph.template_store import has_current_template, load_template

TEMPLATE_PATH = Path("copy/graph.onnx.gz")
SCENE = generate_scene(1000)


@pytest.fixture
def model_copy(trained_model_directory):
    """Return the directory `copy`, a modifiable copy of the tiny model's run."""
    return shutil.copytree(trained_model_directory, Path("copy"))


@pytest.fixture
def without_train_extra(model_copy, monkeypatch):
    """Hide the extra, and the graphs that other tests have cached, with which no template would be read."""
    monkeypatch.setenv("DEPTHFUSE_CACHE", "cache")
    monkeypatch.setattr("depthfuse.extras.find_spec", lambda _: None)


@pytest.fixture
def forbid_tracing(model_copy, monkeypatch):
    """Fail on a trace, after caching that of the tiny model, which other tests may have evicted."""
    build_template(find_model(model_copy), None)
    monkeypatch.setattr("depthfuse.onnx_graph.tracing.trace_module", lambda *_: pytest.fail("The module was traced."))


def read_proto():
    return onnx.load_from_string(gzip.decompress(TEMPLATE_PATH.read_bytes()))


def write_proto(proto):
    TEMPLATE_PATH.write_bytes(gzip.compress(proto.SerializeToString()))


def update_header(**fields):
    proto = read_proto()
    proto.doc_string = json.dumps(json.loads(proto.doc_string) | fields)
    write_proto(proto)


def perturb_weights(directory):
    """Change every weight of the model by up to 20%."""
    rng = np.random.default_rng(0)
    weights = load_file(directory / "model.safetensors")
    for key, value in weights.items():
        weights[key] = np.asarray(value * rng.uniform(0.8, 1.2, value.shape), value.dtype)
    save_file(weights, directory / "model.safetensors")


@pytest.mark.parametrize("name", get_bundled_names())
def test_bundled_template_is_current(name):
    assert has_current_template(find_model(name)), "Run `depthfuse trace --bundled` in an editable installation."


@pytest.mark.parametrize("name", get_bundled_names())
def test_bundled_template_has_no_learned_tensor_except_the_calibration(name):
    proto = read_template(find_model(name), None).proto
    tensors = [message for message in iterate_messages(proto) if isinstance(message, onnx.TensorProto)]
    # A backbone's smallest tensor has 384 different values. Constants such as an identity matrix have few.
    names = [tensor.name for tensor in tensors if len(np.unique(onnx.numpy_helper.to_array(tensor))) > 100]
    assert [name for name in names if not name.endswith(".smoothing")] == []


def test_template_has_no_local_path(model_copy):
    assert b".py" not in gzip.decompress(TEMPLATE_PATH.read_bytes())


@pytest.mark.usefixtures("forbid_tracing")
@pytest.mark.parametrize("output_name", ["estimated_m", "mask_confidence", "domain_distance"])
def test_trace_of_other_weights_is_reused_and_matches_pytorch(model_copy, output_name):
    perturb_weights(model_copy)
    saved = find_model(model_copy)
    inputs = build_graph_inputs(saved.config.architecture, SCENE.rgb, np.float32(SCENE.depth_mm / 1000), (6, 8))
    expected = PytorchBackend.from_saved(saved)(inputs)[output_name]
    np.testing.assert_allclose(load_cpu_graph(saved, "fp32", 1, None)(inputs)[output_name], expected, rtol=0.002)


@pytest.mark.usefixtures("forbid_tracing")
def test_trace_is_not_reused_for_another_constant(model_copy, monkeypatch):
    monkeypatch.setattr("depthfuse.nn.domain._NEIGHBOR_COUNT", 2)  # it becomes an attribute of a module
    perturb_weights(model_copy)
    TEMPLATE_PATH.unlink()
    with pytest.raises(pytest.fail.Exception, match="was traced"):
        load_template(find_model(model_copy), None)


@pytest.mark.usefixtures("without_train_extra")
class TestWithoutTrainExtra:
    def test_renamed_classes_keep_the_template(self):
        config = json.loads(Path("copy/config.json").read_text())
        config["architecture"]["mask_classes"][0]["name"] = "renamed"
        Path("copy/config.json").write_text(json.dumps(config))
        assert depthfuse.load("copy").mask_classes[0] == "renamed"

    def test_missing_template_names_both_fixes(self):
        TEMPLATE_PATH.unlink()
        with pytest.raises(DepthfuseError, match=r"has no graph\.onnx\.gz.*depthfuse\[train\].*depthfuse trace"):
            depthfuse.load("copy")

    def test_template_of_other_weights_is_refused(self, model_copy):
        perturb_weights(model_copy)
        with pytest.raises(DepthfuseError, match="traced for other weights"):
            depthfuse.load("copy")

    def test_template_of_another_architecture_is_refused(self):
        config = json.loads(Path("copy/config.json").read_text())
        config["architecture"]["median_depth_m"] *= 2
        Path("copy/config.json").write_text(json.dumps(config))
        with pytest.raises(DepthfuseError, match="another architecture"):
            depthfuse.load("copy")

    def test_template_of_another_format_is_refused(self):
        update_header(format_version=99, model_digest=None)
        with pytest.raises(DepthfuseError, match="graph of format 99"):
            depthfuse.load("copy")

    @pytest.mark.parametrize(
        "corrupt",
        [lambda _: b"", lambda content: content[:-5], lambda content: content[:900] + bytes(4) + content[904:]],
        ids=["empty", "truncated", "zeroed"],
    )
    def test_corrupted_template_is_refused(self, corrupt):
        TEMPLATE_PATH.write_bytes(corrupt(TEMPLATE_PATH.read_bytes()))
        with pytest.raises(DepthfuseError, match="corrupted graph"):
            depthfuse.load("copy")

    def test_template_with_external_data_is_refused(self):
        proto = read_proto()
        tensor = proto.graph.node[0].attribute.add(name="branch").g.initializer.add()
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="config.json")
        write_proto(proto)
        with pytest.raises(DepthfuseError, match="refers to other files"):
            depthfuse.load("copy")

    def test_oversized_template_is_refused(self):
        TEMPLATE_PATH.write_bytes(gzip.compress(bytes(2**23 + 1)))
        with pytest.raises(DepthfuseError, match="more than 8 MiB"):
            depthfuse.load("copy")

    def test_template_with_too_many_nodes_is_refused(self):
        proto = read_proto()
        proto.graph.node.extend([onnx.NodeProto()] * 100_000)
        write_proto(proto)
        with pytest.raises(DepthfuseError, match="more than 100000 elements"):
            depthfuse.load("copy")

    def test_repeated_block_is_refused(self):
        proto = read_proto()
        proto.graph.node.append(next(node for node in proto.graph.node if node.domain == "depthfuse"))
        write_proto(proto)
        with pytest.raises(DepthfuseError, match="block 0 occurs 2 times"):
            depthfuse.load("copy")

    def test_repeated_weight_is_refused(self):
        proto = read_proto()
        proto.graph.input.append(proto.graph.input[-1])
        write_proto(proto)
        with pytest.raises(DepthfuseError, match="occurs 2 times"):
            depthfuse.load("copy")

    def test_unknown_weight_is_named(self):
        proto = read_proto()
        proto.graph.input[-1].doc_string = "network.unknown"
        write_proto(proto)
        with pytest.raises(DepthfuseError, match=r"does not match the model's weights.*network\.unknown"):
            depthfuse.load("copy")

    def test_unknown_operator_is_named(self):
        proto = read_proto()
        proto.graph.node[0].op_type = "Unknown"
        write_proto(proto)
        with pytest.raises(DepthfuseError, match="Unknown"):
            depthfuse.load("copy")

    def test_template_of_other_source_code_is_used(self, model):
        update_header(source_digest="other")
        np.testing.assert_array_equal(depthfuse.load("copy").predict(SCENE.rgb).mask, model.predict(SCENE.rgb).mask)

    def test_template_of_other_source_code_is_reported(self, capsys):
        update_header(source_digest="other")
        load_template(find_model("copy"), None)
        assert "another version of depthfuse" in capsys.readouterr().err


def test_template_of_other_source_code_is_traced_again(model_copy):
    update_header(source_digest="other")
    assert load_template(find_model(model_copy), None).header.is_source_current


def test_prediction_does_not_write_to_the_model_directory(model_copy):
    TEMPLATE_PATH.unlink()
    depthfuse.load(model_copy)
    assert not TEMPLATE_PATH.exists()


@pytest.mark.parametrize("directory", ["copy", "copy/model"])
def test_trace_command_writes_the_file_that_training_wrote(model_copy, run_command, directory):
    expected = TEMPLATE_PATH.read_bytes()
    Path(directory, "graph.onnx.gz").unlink()
    run_command("trace", "copy")
    assert Path(directory, "graph.onnx.gz").read_bytes() == expected


def test_trace_command_skips_current_templates(model_copy, run_command):
    assert json.loads(run_command("trace", "copy", "--json").stdout) == {"files": []}


def test_trace_command_accepts_a_bundled_name(model_copy, run_command, monkeypatch):
    monkeypatch.setattr("depthfuse.config.model_store.BUNDLED_DIRECTORY", model_copy.absolute())
    assert run_command("trace", "model").stdout == "All graphs are up to date.\n"


def test_trace_command_includes_the_estimator(model_copy, run_command):
    shutil.copytree("copy/model", "copy/estimator", ignore=shutil.ignore_patterns("graph.onnx.gz"))
    run_command("trace", "copy")
    assert has_current_template(find_model("copy/estimator"))


def test_trace_command_refuses_a_model_that_onnx_cannot_express(run_command):
    directory = Path(__file__).parents[1] / "compatibility/fixtures/0.7.0/models/cao-dcnf"
    Path("dcnf").mkdir()
    shutil.copy(directory / "config.json", "dcnf")
    Path("dcnf/model.safetensors").touch()
    assert "cannot be traced" in run_command("trace", "dcnf").stderr

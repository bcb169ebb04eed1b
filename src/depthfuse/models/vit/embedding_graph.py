"""An ONNX graph that describes images by the class token of a pretrained DINOv2. It needs no PyTorch."""

import math

import numpy as np
import onnx

from depthfuse.models.vit.block_graph import build_block
from depthfuse.models.vit.block_weights import BlockWeights
from depthfuse.models.vit.config import PATCH_SIZE
from depthfuse.models.vit.pretrained_weights import IMAGENET_MEAN, IMAGENET_STD, PretrainedWeights
from depthfuse.onnx_graph.subgraphs import Subgraph, create_empty_model

# It computes `VitBackbone.embed_patches` for one image. `Cast<to = 1>` converts to float32.
_EMBED_PATCHES = f"""
embed_patches (uint8[1, H, W, 3] image, mean, std, weight, bias, class_token, positions) => (float[1, T, C] tokens) {{
    pixels = Cast<to = 1>(image)
    centered = Sub(pixels, mean)
    standardized = Div(centered, std)
    channels_first = Transpose<perm = [0, 3, 1, 2]>(standardized)
    patches = Conv<strides = [{PATCH_SIZE}, {PATCH_SIZE}]>(channels_first, weight, bias)
    map_shape = Shape(patches)
    resized_positions = Resize<mode = "cubic">(positions, "", "", map_shape)
    token_map = Add(patches, resized_positions)
    flat_shape = Constant<value_ints = [0, 0, -1]>()
    flat_map = Reshape(token_map, flat_shape)
    patch_tokens = Transpose<perm = [0, 2, 1]>(flat_map)
    tokens = Concat<axis = 1>(class_token, patch_tokens)
}}"""
_NORMALIZE_CLASS_TOKEN = """
normalize_class_token (float[1, T, C] tokens) => (float[1, C] embedding) {
    zero = Constant<value_int = 0>()
    class_token = Gather<axis = 1>(tokens, zero)
    mean = ReduceMean(class_token)
    centered = Sub(class_token, mean)
    embedding = LpNormalization(centered)
}"""


def build_embedding_graph(weights: PretrainedWeights) -> bytes:
    """Return the serialized fp32 model that `Architecture.build_embedding_graph` describes."""
    config = weights.config
    subgraphs = [_build_patch_embedding(weights)]
    for index in range(config.num_hidden_layers):
        subgraphs.append(build_block(BlockWeights.from_state(weights.read_block(index)), config.num_attention_heads))
    subgraphs.append(Subgraph(_NORMALIZE_CLASS_TOKEN))

    model = create_empty_model()
    input_name = "image"
    model.graph.input.append(onnx.helper.make_tensor_value_info(input_name, onnx.TensorProto.UINT8, [1, "H", "W", 3]))
    while subgraphs:
        output_name = f"layer{len(subgraphs)}" if len(subgraphs) > 1 else "embedding"
        model.graph.MergeFrom(subgraphs.pop(0).build_graph(input_name, output_name, "fp32"))
        input_name = output_name
    model.graph.output.append(onnx.helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, [1, "C"]))
    return model.SerializeToString()


def _build_patch_embedding(weights: PretrainedWeights) -> Subgraph:
    state = weights.read_embeddings()
    class_position, patch_positions = np.split(state["positions"], [1], axis=1)
    side = math.isqrt(patch_positions.shape[1])
    arrays = [
        np.array(IMAGENET_MEAN, np.float32),
        np.array(IMAGENET_STD, np.float32),
        state["patches.weight"].reshape(-1, 3, PATCH_SIZE, PATCH_SIZE),
        state["patches.bias"],
        state["class_token"] + class_position,
        patch_positions.reshape(1, side, side, -1).transpose(0, 3, 1, 2),
    ]
    return Subgraph(_EMBED_PATCHES, arrays)

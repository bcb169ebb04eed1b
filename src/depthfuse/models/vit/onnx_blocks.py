"""Converts the blocks of a `VitBackbone` for ONNX: to placeholders in a trace, or to an int8 graph."""

import onnx
import torch
from torch import Tensor, nn

from depthfuse.models.vit.backbone import VitBackbone
from depthfuse.models.vit.block_graph import build_block, describe_tokens
from depthfuse.models.vit.block_weights import BlockCalibration
from depthfuse.models.vit.int8_calibration import calibrate_blocks, get_head_count, read_block_weights
from depthfuse.onnx_graph.subgraphs import PLACEHOLDER_OPERATOR, create_empty_model

INPUT_NAME = "tokens"  # of `build_int8_blocks`


class OnnxBlock(nn.Module):
    """The placeholder of a block, which `BackboneLayers` expands. It can be traced, but cannot run in PyTorch.

    Its state is the block's calibration, which the graph template thus stores.
    """

    def __init__(self, index: int, calibration: BlockCalibration) -> None:
        super().__init__()
        self.index = index
        for name, array in calibration.to_state().items():
            self.register_buffer(name, torch.from_numpy(array))

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.onnx.ops.symbolic(
            PLACEHOLDER_OPERATOR, (tokens,), {"index": self.index}, dtype=tokens.dtype, shape=tokens.shape, version=1
        )


def convert_to_onnx_blocks(backbone: VitBackbone) -> None:
    """Calibrate `backbone`, and replace each of its blocks by an `OnnxBlock`."""
    for index, calibration in enumerate(calibrate_blocks(backbone, backbone.block_count)):
        backbone.blocks[index] = OnnxBlock(index, calibration).eval()


def build_int8_blocks(backbone: VitBackbone, block_count: int) -> onnx.ModelProto:
    """Return the first `block_count` blocks in int8. The outputs are the levels of `backbone.forward_frozen`."""
    model = create_empty_model()
    model.graph.input.append(describe_tokens(INPUT_NAME))
    input_name = INPUT_NAME
    for index, calibration in enumerate(calibrate_blocks(backbone, block_count)):
        block = backbone.blocks[index]
        output_name = f"blocks.{index}"
        subgraph = build_block(read_block_weights(block), get_head_count(block), calibration)
        model.graph.MergeFrom(subgraph.build_graph(input_name, output_name, "int8"))
        if index in backbone.out_indices or index == block_count - 1:
            model.graph.output.append(describe_tokens(output_name))
        input_name = output_name
    return model

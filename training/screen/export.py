"""Export the trained models as int8 ONNX graphs that take one text or window."""

from typing import Any

import numpy as np
import safetensors.numpy
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from training.screen.config import END_ID, START_ID
from training.screen.data.sampling import TokenIds
from training.screen.models.encoder import EncoderClassifier
from training.screen.models.ngrams import STRIDE, NgramClassifier
from training.screen.models.vocabulary import quantize_rows

RUNTIME_OPERATORS = ("QAttention", "DynamicQuantizeMatMul", "SkipLayerNormalization", "BiasGelu")
MAX_WEIGHT_CODE = 63
"""With 127, sums saturate on processors without VNNI, and scores differ between machines."""
ACTIVATION_HEADROOM = 1.2
"""The range of a detector's output, as a multiple of its strongest response to the calibration text."""


class GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> Any:
        """Return the output names. Each input is another node's output name, or a constant."""
        names = [f"value_{len(self._nodes)}_{index}" for index in range(output_count)]
        domain = "com.microsoft" if operator in RUNTIME_OPERATORS else ""
        self._nodes.append(
            helper.make_node(operator, [*map(self._add_input, inputs)], names, domain=domain, **attributes)
        )
        return names if output_count > 1 else names[0]

    def add_quantized_matmul(self, states: str, layer: nn.Linear) -> str:
        """Multiply by the layer's weight. The next operator adds the bias."""
        codes, scales = quantize_rows(layer.weight, MAX_WEIGHT_CODE)
        return self.add_node("DynamicQuantizeMatMul", states, codes.T, scales)

    def add_head(self, states: str, head: nn.Sequential, input_scales: Tensor | float = 1.0) -> str:
        hidden = self.add_node("Gemm", states, head[0].weight * input_scales, head[0].bias, transB=1)
        return self.add_node("Gemm", self.add_node("Relu", hidden), head[2].weight, head[2].bias, transB=1)

    def serialize_model(self, input_name: str, input_type: int, input_shape: list, outputs: dict[str, str]) -> bytes:
        nodes = self._nodes + [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        input_info = helper.make_tensor_value_info(input_name, input_type, input_shape)
        output_infos = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(nodes, "main", [input_info], output_infos, self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def _add_input(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = value.detach().numpy() if isinstance(value, Tensor) else np.array(value, dtype=np.int64)
        self._constants.append(numpy_helper.from_array(np.array(array, order="C"), f"constant_{len(self._constants)}"))
        return self._constants[-1].name


@torch.no_grad()
def export_ngrams(model: NgramClassifier, calibration_ids: TokenIds) -> bytes:
    """Quantize with fixed scales, so that no span's score depends on the rest of the text."""
    graph, table = GraphBuilder(), model.embed_tokens(torch.arange(len(model.table)))
    one, zero = torch.tensor(1.0), torch.tensor(0, dtype=torch.uint8)

    def add_convolution(
        states: str, zero_point: Tensor, layer: nn.Conv1d, input_scales: Tensor, output_scales: Tensor
    ) -> str:
        """The unsigned output acts as a ReLU."""
        scaled_weight = layer.weight * input_scales[:, None] / output_scales[:, None, None]
        codes, scales = quantize_rows(scaled_weight.flatten(1), MAX_WEIGHT_CODE)
        weight_inputs = codes.view(layer.weight.shape), scales, zero.to(torch.int8)
        bias = (layer.bias / output_scales / scales).round().int()
        attributes = {"pads": layer.padding * 2, "dilations": layer.dilation}
        return graph.add_node("QLinearConv", states, one, zero_point, *weight_inputs, one, zero, bias, **attributes)

    narrow, wide = model.narrow_convolution, model.wide_convolution
    responses = narrow(table[calibration_ids].T).relu()
    narrow_scales, wide_scales = (
        ACTIVATION_HEADROOM * values.amax(1).clamp(min=1e-3) / 255 for values in (responses, wide(responses))
    )
    table_scales, table_zero_point = table.abs().amax(0) / 127, zero + 128
    codes = ((table / table_scales).round() + table_zero_point).to(torch.uint8)
    states = graph.add_node(
        "Transpose", graph.add_node("Gather", codes, graph.add_node("Unsqueeze", "ids", [0])), perm=[0, 2, 1]
    )
    states = add_convolution(states, table_zero_point, narrow, table_scales, narrow_scales)
    states = add_convolution(states, zero, wide, narrow_scales, wide_scales)
    # The caller drops the extra last span that the padding produces.
    spans = graph.add_node("MaxPool", states, kernel_shape=[2 * STRIDE], strides=[STRIDE], pads=[0, 2 * STRIDE - 1])
    spans = graph.add_node("Squeeze", graph.add_node("Transpose", spans, perm=[0, 2, 1]), [0])
    logits = graph.add_head(graph.add_node("Cast", spans, to=TensorProto.FLOAT), model.head, wide_scales)
    return graph.serialize_model("ids", TensorProto.INT64, ["tokens"], {"logits": logits})


@torch.no_grad()
def export_embeddings(model: EncoderClassifier) -> bytes:
    codes, scales = quantize_rows(model.encoder.get_input_embeddings().weight, 127)
    arrays = {"codes": codes.numpy(), "scales": scales.numpy(), "frame_ids": np.array([START_ID, END_ID])}
    return safetensors.numpy.save(arrays)


@torch.no_grad()
def export_encoder_stage(model: EncoderClassifier, start_layer: int, end_layer: int, mean_state: Tensor) -> bytes:
    """Export the layers from `start_layer` to the exit at `end_layer`. States have the shape [tokens + 2, width].

    The first stage takes word embeddings. It also returns the window's mean state minus `mean_state`, with unit norm.
    """
    graph, embeddings, states = GraphBuilder(), model.encoder.embeddings, "states"
    if start_layer == 0:
        positions = embeddings.position_embeddings.weight + embeddings.token_type_embeddings.weight[0]
        positions = graph.add_node("Slice", positions, [0], graph.add_node("Shape", states, end=1), [0])
        norm, states = embeddings.LayerNorm, graph.add_node("Add", states, positions)
        states = graph.add_node("LayerNormalization", states, norm.weight, norm.bias, epsilon=norm.eps)
    states = graph.add_node("Unsqueeze", states, [0])
    for layer in model.encoder.encoder.layer[start_layer:end_layer]:
        states = _add_encoder_layer(graph, states, layer)
    states = graph.add_node("Squeeze", states, [0])
    text_states = graph.add_node("Slice", states, [1], [-1], [0])
    token_logits = graph.add_head(text_states, model.heads[model.exit_layers.index(end_layer)])
    weighted_logits = graph.add_node("Mul", graph.add_node("Softmax", token_logits, axis=0), token_logits)
    logits = graph.add_node("ReduceSum", weighted_logits, [0], keepdims=0)
    outputs = {"next_states": states, "logits": logits, "token_logits": token_logits}
    if start_layer == 0:
        centered = graph.add_node("Sub", graph.add_node("ReduceMean", text_states, axes=[0], keepdims=0), mean_state)
        outputs["embedding"] = graph.add_node("LpNormalization", centered, axis=0)
    return graph.serialize_model("states", TensorProto.FLOAT, ["tokens", len(mean_state)], outputs)


def _add_encoder_layer(graph: GraphBuilder, states: str, layer: nn.Module) -> str:
    def add_residual_block(inputs: str, residual: str, block: Any) -> str:
        norm, update = block.LayerNorm, graph.add_quantized_matmul(inputs, block.dense)
        parameters = norm.weight, norm.bias, block.dense.bias
        return graph.add_node("SkipLayerNormalization", update, residual, *parameters, epsilon=norm.eps)

    attention = layer.attention.self
    projections = attention.query, attention.key, attention.value
    codes, scales = quantize_rows(torch.cat([projection.weight for projection in projections]), MAX_WEIGHT_CODE)
    bias = torch.cat([projection.bias for projection in projections])
    quantized, scale, zero_point = graph.add_node("DynamicQuantizeLinear", states, output_count=3)
    inputs = quantized, codes.T, bias, scale, scales, "", zero_point
    attended = graph.add_node("QAttention", *inputs, num_heads=attention.num_attention_heads)
    states = add_residual_block(attended, states, layer.attention.output)
    dense = layer.intermediate.dense
    expanded = graph.add_node("BiasGelu", graph.add_quantized_matmul(states, dense), dense.bias)
    return add_residual_block(expanded, states, layer.output)

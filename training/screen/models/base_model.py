"""Recover trainable weights from the int8 ONNX graphs of a format 2 model, from which training continues."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

EXIT_LAYER = 3
ACTIVATION_SCALE = 64
"""The first stage's activations are codes up to 255. Dividing by this gives values that suit the optimizer."""


def recover_encoder_weights(model_directory: Path) -> dict[str, Tensor]:
    """Return the state of a BertModel, the last head under `head.`, and the exit's head under `exit.`."""
    nodes = _GraphConstants(model_directory / "encoder.onnx")
    codes, scales, *_ = (constants[0] for constants in nodes.find_constants("Gather"))
    positions = nodes.find_constants("Slice")[0][0]
    weights = {
        "attention_head_count": torch.tensor(nodes.find_integer_attribute("num_heads")),
        "embeddings.word_embeddings.weight": codes * scales,
        "embeddings.position_embeddings.weight": positions,
        "embeddings.token_type_embeddings.weight": torch.zeros(1, positions.shape[1]),  # included in the positions
    }

    def add_layer(name: str, weight: Tensor, bias: Tensor) -> None:
        weights.update({f"{name}.weight": weight, f"{name}.bias": bias})

    add_layer("embeddings.LayerNorm", *nodes.find_constants("LayerNormalization")[0])
    attentions = nodes.find_constants("QAttention")
    matrices = [(codes * scales).T for codes, scales in nodes.find_constants("DynamicQuantizeMatMul")]
    exit_matrix = matrices.pop(3 * EXIT_LAYER)
    norms, gelu_biases = nodes.find_constants("SkipLayerNormalization"), nodes.find_constants("BiasGelu")
    for index, (codes, bias, scales) in enumerate(attentions):
        prefix = f"encoder.layer.{index}"
        for name, *parameters in zip(
            ("query", "key", "value"), (codes * scales).T.chunk(3), bias.chunk(3), strict=True
        ):
            add_layer(f"{prefix}.attention.self.{name}", *parameters)
        add_layer(f"{prefix}.intermediate.dense", matrices[3 * index + 1], gelu_biases[index][0])
        for offset, block in enumerate(("attention.output", "output")):
            norm_weight, norm_bias, dense_bias = norms[2 * index + offset]
            add_layer(f"{prefix}.{block}.dense", matrices[3 * index + 2 * offset], dense_bias)
            add_layer(f"{prefix}.{block}.LayerNorm", norm_weight, norm_bias)
    add_layer("exit.0", exit_matrix, next(constants[0] for constants in nodes.find_constants("Add") if constants))
    for name, constants in zip(("exit.2", "head"), nodes.find_constants("Gemm"), strict=True):
        add_layer(name, *constants)
    return weights


def recover_ngram_weights(model_directory: Path) -> dict[str, Tensor]:
    """Return the token table, both convolutions, and the linear head under `head.`."""
    nodes = _GraphConstants(model_directory / "ngrams.onnx")
    weights = {"table": (nodes.find_constants("Gather")[0][0].float() - 128) / ACTIVATION_SCALE}
    for name, constants in zip(("narrow", "wide"), nodes.find_constants("QLinearConv"), strict=True):
        codes, scales, bias = constants[2], constants[3], constants[-1]
        weights[f"{name}_convolution.weight"] = codes * scales[:, None, None]
        weights[f"{name}_convolution.bias"] = bias * scales / ACTIVATION_SCALE
    matrix, bias = nodes.find_constants("Gemm")[0]
    return weights | {"head.weight": matrix.T * ACTIVATION_SCALE, "head.bias": bias}


class _GraphConstants:
    def __init__(self, path: Path) -> None:
        self._graph = onnx.load(path).graph
        self._nodes = list(self._iterate_nodes(self._graph))

    def find_integer_attribute(self, name: str) -> int:
        return next(item.i for node in self._graph.node for item in node.attribute if item.name == name)

    def find_constants(self, operator: str) -> list[list[Tensor]]:
        """Return the constant inputs of each node of this type, in execution order."""
        return [constants for node_operator, constants in self._nodes if node_operator == operator]

    def _iterate_nodes(self, graph: onnx.GraphProto) -> Iterator[tuple[str, list[Tensor]]]:
        constants = {tensor.name: torch.tensor(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        for node in graph.node:
            yield node.op_type, [constants[name] for name in node.input if name in constants]
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from self._iterate_nodes(attribute.g)

"""The small network that maps a state to one logit for each head."""

import torch
from torch import Tensor, nn

from training.screen.config import HEADS

HIDDEN_WIDTH = 128
_INITIAL_ROWS = {"unsafe_reply": "harmful", "self_harm": "harmful"}
"""A head that the base model lacks starts as a copy of another."""
_NEW_HEAD_BIAS = -2.0


def create_head(input_width: int, hidden_width: int = HIDDEN_WIDTH) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, len(HEADS)))


def extend_outputs(weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Extend the base model's output layer to all of `HEADS`."""
    rows = [HEADS.index(_INITIAL_ROWS.get(head, head)) for head in HEADS]
    return weight[rows], bias[rows] + torch.tensor([_NEW_HEAD_BIAS * (head in _INITIAL_ROWS) for head in HEADS])


@torch.no_grad()
def convert_linear_head(weight: Tensor, bias: Tensor) -> nn.Sequential:
    """Return a head that initially equals the linear one, because x = relu(x) - relu(-x)."""
    head, (weight, bias), identity = create_head(weight.shape[1]), extend_outputs(weight, bias), torch.eye(len(HEADS))
    head[0].weight[: 2 * len(HEADS)] = torch.cat([weight, -weight])
    head[0].bias[: 2 * len(HEADS)] = torch.cat([bias, -bias])
    head[2].weight.zero_()[:, : 2 * len(HEADS)] = torch.cat([identity, -identity], 1)
    head[2].bias.zero_()
    return head

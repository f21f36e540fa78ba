"""Batching, the resumable training loop and inference, for both stages."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

from training.screen.config import PAD_ID, Schedule
from training.screen.data.windows import WindowSet

INFERENCE_BATCH_TOKENS = 2_000
WARMUP_STEPS = 30
RESUME_WARMUP_STEPS = 8
CHECKPOINT_INTERVAL_S = 180
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    indices: np.ndarray  # [batch], into the window set
    ids: Tensor  # [batch, tokens]
    lengths: Tensor  # [batch]
    targets: Tensor  # [batch, heads], NaN where there is none
    payload_spans: Tensor  # [batch, 2]


def iterate_batches(windows: WindowSet, batch_tokens: int, seed: int) -> Iterator[Batch]:
    """Yield one epoch of shuffled batches, each of windows of similar length."""
    rng, starts = np.random.default_rng(seed), np.cumsum(windows.lengths) - windows.lengths
    order = np.argsort(windows.lengths + 3 * rng.random(len(starts)))
    groups = np.split(order, np.flatnonzero(np.diff(np.cumsum(windows.lengths[order] + 2) // batch_tokens)) + 1)
    for indices in (groups[index] for index in rng.permutation(len(groups))):
        lengths = windows.lengths[indices]
        positions = np.arange(lengths.max())
        ids = np.where(
            positions < lengths[:, None], windows.ids.take(starts[indices, None] + positions, mode="clip"), PAD_ID
        )
        arrays = ids.astype(np.int64), lengths, windows.targets[indices], windows.payload_spans[indices]
        yield Batch(indices, *map(torch.from_numpy, arrays))


def compute_masked_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy, which is zero where a target is NaN."""
    targets = targets.expand_as(logits)
    losses = functional.binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
    return losses * ~targets.isnan()


def train_model(model: nn.Module, windows: WindowSet, schedule: Schedule, output_file: Path) -> None:
    """Write the trained parameters to `output_file`. A resumed run restarts the optimizer's moments."""
    groups = model.train().create_parameter_groups(schedule.learning_rate)
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    checkpoint_file, first_step, elapsed_s = output_file.with_suffix(".checkpoint"), 0, 0
    if checkpoint_file.exists():
        model.load_state_dict(checkpoint := load_file(checkpoint_file), strict=False)
        first_step, elapsed_s = checkpoint["progress"].tolist()
    step_tokens = schedule.batch_tokens * schedule.batches_per_step
    examples_per_step = step_tokens / (windows.lengths.mean() + 2)
    batches = (batch for epoch in count() for batch in iterate_batches(windows, schedule.batch_tokens, epoch))
    batches = islice(batches, first_step * schedule.batches_per_step, None)
    start_time, checkpoint_time, losses = monotonic() - elapsed_s, monotonic(), []
    for step in count(first_step):
        elapsed_s = monotonic() - start_time
        if (progress := max(elapsed_s / schedule.max_seconds, step * step_tokens / schedule.max_tokens)) >= 1:
            break
        if monotonic() - checkpoint_time > CHECKPOINT_INTERVAL_S:
            logger.info("%s: %.0f%% done, loss %.3f.", output_file.stem, 100 * progress, np.mean(losses or 0))
            _save_atomically(parameters | {"progress": torch.tensor([step, int(elapsed_s)])}, checkpoint_file)
            checkpoint_time, losses = monotonic(), []
        for batch in islice(batches, schedule.batches_per_step):
            loss = model.compute_loss(batch) / examples_per_step
            loss.backward()
            losses.append(loss.item() * schedule.batches_per_step)
        for parameter in parameters.values():
            parameter.grad = parameter.grad.to_dense().contiguous()
        nn.utils.clip_grad_norm_(parameters.values(), 2.0)
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * min(
                (step + 1) / WARMUP_STEPS, (step - first_step + 1) / RESUME_WARMUP_STEPS, 1, (1 - progress) / 0.7
            )
        optimizer.step()
        optimizer.zero_grad()
    logger.info("%s: trained on %d tokens in %.0f s.", output_file.stem, step * step_tokens, elapsed_s)
    _save_atomically(parameters, output_file)
    checkpoint_file.unlink(missing_ok=True)


@torch.no_grad()
def predict_logits(model: nn.Module, windows: WindowSet) -> np.ndarray:
    """Return the last exit's logits: [windows, heads]."""
    model.eval()
    logits = np.zeros_like(windows.targets)
    for batch in iterate_batches(windows, INFERENCE_BATCH_TOKENS, 0):
        logits[batch.indices] = model(batch.ids, batch.lengths)[0][-1].numpy()
    return logits


def _save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    partial_file = path.with_suffix(".partial")
    save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, partial_file)
    partial_file.replace(path)

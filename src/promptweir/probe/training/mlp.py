"""Train the default method's classifier. docs/probe-results.md compares it with the alternatives."""

import math

import torch

from promptweir.probe.classifiers import Floats, Tensors

HIDDEN_SIZE = 32
_BATCH_SIZE = 128
_EPOCHS = 12
_MIN_STEPS, _MAX_STEPS = 150, 1200  # training still runs for at least two epochs
_LEARNING_RATE = 1e-3
_FULL_RATE_FEATURE_COUNT = 5000  # Adam's step size is per weight, so the learning rate is reduced for larger inputs
_WEIGHT_DECAY = 3.0
_NOISE_STD = 1.5  # input noise, in standard deviations; it prevents overfitting when features outnumber rows
_LABEL_SMOOTHING = 0.02
_STATISTICS_SAMPLE_SIZE = 4096


def train_mlp(features: Floats, labels: Floats) -> Tensors:
    """Return the tensors of an `MlpClassifier`. `features` is [rows, 3, layers, width], and may be memory-mapped."""
    rng = torch.Generator().manual_seed(0)
    shape, size = features.shape[1:], math.prod(features.shape[1:])

    def load_batch(indexes: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(features[indexes.numpy()]).reshape(len(indexes), size).float()

    sample = load_batch(torch.randperm(len(labels), generator=rng)[:_STATISTICS_SAMPLE_SIZE])
    scale, mean = torch.std_mean(sample, dim=0)
    del sample
    scale, mean = (scale + 0.01 * scale.median() + 1e-4).half().float(), mean.half().float()  # rounded as when stored
    weight = (torch.randn(HIDDEN_SIZE, size, generator=rng) / math.sqrt(3 * size)).requires_grad_()
    output_weight = (torch.tensor([1.0, -1.0]).repeat(HIDDEN_SIZE // 2) / math.sqrt(3 * HIDDEN_SIZE)).requires_grad_()
    bias, output_bias = torch.zeros(HIDDEN_SIZE, requires_grad=True), torch.zeros(1, requires_grad=True)

    steps_per_epoch = math.ceil(len(labels) / _BATCH_SIZE)
    epochs = max(2, round(min(max(_EPOCHS * steps_per_epoch, _MIN_STEPS), _MAX_STEPS) / steps_per_epoch))
    learning_rate = _LEARNING_RATE * min(1.0, math.sqrt(_FULL_RATE_FEATURE_COUNT / size))
    parameters = [weight, bias, output_weight, output_bias]
    optimizer = torch.optim.AdamW(parameters, learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=epochs * steps_per_epoch, pct_start=0.1, cycle_momentum=False
    )
    label_tensor = torch.from_numpy(labels).float()
    targets = label_tensor * (1 - 2 * _LABEL_SMOOTHING) + _LABEL_SMOOTHING
    row_weights = torch.where(label_tensor > 0, 0.5 / label_tensor.mean(), 0.5 / (1 - label_tensor.mean()))
    noise = _NOISE_STD * torch.randn(_BATCH_SIZE * size * 2, generator=rng)  # each step reads from a random offset
    with torch.enable_grad():
        for _ in range(epochs):
            for batch in torch.split(torch.randperm(len(labels), generator=rng), _BATCH_SIZE):
                offset = int(torch.randint(_BATCH_SIZE * size, (), generator=rng))
                batch_noise = noise[offset : offset + len(batch) * size].view(-1, size)
                inputs = load_batch(batch).sub_(mean).div_(scale).add_(batch_noise)
                logits = torch.nn.functional.linear(inputs, weight, bias).relu() @ output_weight + output_bias
                loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets[batch], row_weights[batch])
                optimizer.zero_grad()
                torch.autograd.backward(loss)
                optimizer.step()
                scheduler.step()
    tensors = {
        "weight": weight.reshape(HIDDEN_SIZE, *shape).half(),
        "mean": mean.reshape(shape).half(),
        "scale": scale.reshape(shape).half(),
        "bias": bias,
        "out": output_weight,
        "out_bias": output_bias,
    }
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}

"""The time that a job's matrix products alone would take, at the best rate that this machine shows."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from anytune import TrainOptions
from anytune.agent.factory import build_preview
from anytune.data.dataset import Dataset
from anytune.models.processing.batch import IGNORE
from anytune.models.processing.packing import common_prefix


def peak_rate(dtype: torch.dtype) -> float:
    """Operations a second, by the better of torch's two libraries on a CPU."""
    size, device = (8192, "cuda") if torch.cuda.is_available() else (2048, "cpu")
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    products: list[Callable[[], Any]] = [partial(nn.functional.linear, left, right)]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(partial(torch.ops.mkldnn._linear_pointwise, left, right, None, "none", [], ""))
    best = math.inf
    for product in products * 12:
        start = time.perf_counter()
        product()[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


class Work(NamedTuple):
    """A job's tokens, and its operations with a cold and with a warm cache."""

    tokens: int
    cold: float
    warm: float


def work_of(job: dict[str, Any]) -> Work:
    """Frozen layers need two products for a token: forward, and the input's gradient."""
    options = TrainOptions(**job)
    processor, samples = build_preview(options).processor, list(Dataset(options, "data").entries.samples)
    batch, rows = processor([one for sample in samples for one in sample.conversations]), len(samples)
    tokens = batch.tokens - common_prefix(batch.examples) * (rows - math.ceil(rows / job["batch_size"]))
    if options.objective == "dpo":
        tokens -= sum(example.targets.count(IGNORE) for example in batch.examples[1::2])  # a pair shares its prompt
    model = _skeleton(job["llm"])
    config = model.config.get_text_config()
    head = config.vocab_size * config.hidden_size
    warm = 4 * job["epochs"] * (_weights(model.get_decoder()) * tokens + head * batch.counts["lm"])
    if options.objective == "dpo":
        warm += warm // (2 * job["epochs"])  # the reference's one forward pass
    if source := job.get("encoders", {}).get("audio"):
        tower = _skeleton(source).get_encoder()
        positions = tower.config.max_source_positions
    elif tower := getattr(model, "vision_model", None):
        positions = (tower.config.image_size // tower.config.patch_size) ** 2
    else:
        return Work(job["epochs"] * batch.tokens, warm, warm)
    attention = 2 * positions * tower.config.hidden_size * tower.config.num_hidden_layers
    return Work(job["epochs"] * batch.tokens, warm + 2 * rows * positions * (_weights(tower) + attention), warm)


def _skeleton(source: str) -> Any:
    with torch.device("meta"):
        return AutoModel.from_config(AutoConfig.from_pretrained(source))


def _weights(model: nn.Module) -> int:
    return sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Linear))

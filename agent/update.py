"""One optimizer update: forward and backward over the micro-batches, then the step."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from anytune.agent.ds_config import EngineSettings
from anytune.agent.ranks import Ranks
from anytune.console import log
from anytune.errors import AnytuneError
from anytune.models.protocol import Batch, StepOutput

_PHASES = ("data", "forward", "backward", "optimizer")
# Engines that hold the gradients of an update that failed. DeepSpeed has no way to drop them under every stage.
_UNFINISHED: WeakSet[Any] = WeakSet()


class Stopwatch:
    """Seconds spent in each phase of an update."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = dict.fromkeys(_PHASES, 0.0)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # or the time would go to whichever phase next waits for the GPU
        self.seconds[phase] += time.perf_counter() - start


def run_update(engine: Any, batch: Batch, settings: EngineSettings, ranks: Ranks, watch: Stopwatch) -> dict[str, float]:
    """Returns the update's figures, which are the same on every rank."""
    if engine in _UNFINISHED:
        raise AnytuneError("an earlier update failed midway; save the model, and go on in a new agent with init_from")
    micro_batches = batch.split(settings.micro_batch_size, settings.micro_batch_tokens)
    own_counts = batch.counts
    table = ranks.table([len(micro_batches), batch.tokens, *own_counts.values()])
    _, tokens, *totals = table.sum(dim=0).tolist()
    counts = dict(zip(own_counts, totals, strict=True))
    if not any(counts.values()):
        raise AnytuneError("the batch holds nothing to learn from, on any rank")
    micro_batches += [batch.emptied()] * (int(table[:, 0].max()) - len(micro_batches))

    _UNFINISHED.add(engine)
    sums: dict[tuple[str, str], Any] = defaultdict(float)
    for index, micro_batch in enumerate(micro_batches, 1):
        engine.set_gradient_accumulation_boundary(index == len(micro_batches))
        with watch.timing("forward"):
            output: StepOutput = engine(micro_batch)
            terms = {name: total / max(counts[name], 1) for name, total in output.losses.items()}
        with watch.timing("backward"):
            # DeepSpeed averages gradients over the ranks, and each rank's terms are already its share of the mean.
            engine.backward(sum(terms.values()) * ranks.size, scale_wrt_gas=False)
        for name, term in terms.items():
            sums["loss", name] += term.detach()
        for name, (total, count) in output.metrics.items():
            sums["sum", name] += total.detach()
            sums["count", name] += count

    figures = _over_all_ranks(sums, ranks)
    figures["lr"] = engine.get_lr()[0]
    with watch.timing("optimizer"):
        figures["grad_norm"] = _step(engine, settings, figures["loss"])
    _UNFINISHED.remove(engine)
    seconds = dict(zip(_PHASES, ranks.table(list(watch.seconds.values())).mean(dim=0).tolist(), strict=True))
    figures["tokens_per_second"] = tokens / sum(seconds.values())
    return figures | {f"time/{phase}": value for phase, value in seconds.items()}


def _over_all_ranks(sums: dict[tuple[str, str], Any], ranks: Ranks) -> dict[str, float]:
    keys = sorted(sums)
    totals = dict(zip(keys, ranks.table([float(sums[key]) for key in keys]).sum(dim=0).tolist(), strict=True))
    losses = {f"loss/{name}": value for (kind, name), value in totals.items() if kind == "loss"}
    metrics = {name: value / max(totals["count", name], 1) for (kind, name), value in totals.items() if kind == "sum"}
    return {"loss": sum(losses.values()), **(losses if len(losses) > 1 else {}), **metrics}


def _step(engine: Any, settings: EngineSettings, loss: float) -> float:
    """Returns the gradient's norm before clipping."""
    norm: Tensor | float | None = None
    if settings.zero_stage == 0 and settings.precision == "fp32":
        # Here alone DeepSpeed neither measures the gradient nor keeps a broken one from the weights.
        norm = torch.nn.utils.get_total_norm([p.grad for p in engine.module.parameters() if p.grad is not None])
    if not math.isfinite(loss) or not math.isfinite(norm or 0):
        raise AnytuneError(
            f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite in step {engine.global_steps + 1}; "
            "the weights are as they were before it. Try a lower lr, or another precision"
        )
    engine.step()
    if not engine.was_step_applied():
        if settings.precision != "fp16":  # where skipping is how the loss scale finds its level
            log.warning(f"step {engine.global_steps} was skipped, as its gradient is not finite")
        return math.nan
    if norm is None:
        norm = engine.get_global_grad_norm()
    return math.nan if norm is None else float(norm)

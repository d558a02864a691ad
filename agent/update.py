"""One optimizer update: forward and backward over the micro-batches, then the step."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from anytune.agent.ds_config import EngineSettings
from anytune.agent.engine import dynamic_loss_scaler
from anytune.agent.inventory import is_sharded
from anytune.agent.passes import Tally, evened, total_counts
from anytune.agent.randomness import undisturbed
from anytune.agent.ranks import Ranks
from anytune.errors import AnytuneError
from anytune.models.protocol import Batch, StepOutput

_ROWS_NAMED = 64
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


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, float]
    """The same on every rank."""
    own_figures: dict[str, float]
    fault: str | None
    """Why the update was skipped, with its rows. A loss scale that is finding its level is no fault."""


def run_update(engine: Any, batch: Batch, settings: EngineSettings, ranks: Ranks, watch: Stopwatch) -> Outcome:
    if engine in _UNFINISHED:
        raise AnytuneError("an earlier update failed midway; save the model, and go on in a new agent with resume")
    counts = total_counts(batch.counts, ranks)
    if not any(counts.values()):
        raise AnytuneError("the batch holds nothing to learn from, on any rank")
    micro_batches = evened(batch.split(settings.micro_batch_size, settings.micro_batch_tokens), batch.emptied(), ranks)

    _UNFINISHED.add(engine)
    tally, losses = Tally(), []
    for index, micro_batch in enumerate(micro_batches, 1):
        engine.set_gradient_accumulation_boundary(index == len(micro_batches))
        with watch.timing("forward"):
            output: StepOutput = engine(micro_batch)
            loss: Any = sum(total / max(counts[name], 1) for name, total in output.losses.items())
        with watch.timing("backward"):
            # DeepSpeed averages gradients over the ranks, and each rank's terms are already its share of the mean.
            # It looks only at gradients, so `0 * loss` passes on to them a loss that is not finite.
            engine.backward(loss * (ranks.data_size + 0 * loss.detach()), scale_wrt_gas=False)
        tally.add(micro_batch, output)
        losses.append(loss.detach())

    figures = tally.figures(ranks) | _rates(engine)
    scaler = dynamic_loss_scaler(engine)
    can_scale_down = scaler is not None and scaler.cur_scale > scaler.min_scale
    with watch.timing("optimizer"):
        figures["grad_norm"] = _step(engine, settings, ranks, figures["loss"])
    _UNFINISHED.remove(engine)

    fault = None
    if math.isnan(figures["grad_norm"]) and not math.isfinite(figures["loss"]):
        suspects = [part for part, loss in zip(micro_batches, losses, strict=True) if not loss.isfinite()]
        fault = f"the loss is not finite for {_named(_culprits(engine, suspects, batch.emptied(), ranks), ranks)}"
    elif math.isnan(figures["grad_norm"]) and not can_scale_down:
        fault = f"the gradient is not finite for the batch of {_named(list(batch.origins), ranks)}"

    own = {"tokens": batch.tokens, **{f"time/{phase}": seconds for phase, seconds in watch.seconds.items()}}
    means = dict(zip(own, ranks.table(list(own.values())).mean(dim=0).tolist(), strict=True))
    tokens = means.pop("tokens") * ranks.data_size
    figures |= {"tokens_per_second": tokens / sum(means.values()), **means}
    return Outcome(figures, {"rows": len(batch.origins), **own}, fault)


def skip_update(engine: Any, fault: str) -> Outcome:
    figures = {"loss": math.nan, **_rates(engine), "tokens_per_second": 0.0}
    engine.global_steps += 1
    engine.lr_scheduler.step()
    return Outcome(figures, {}, fault)


def _rates(engine: Any) -> dict[str, float]:
    groups = engine.optimizer.param_groups
    names = [group.get("component", index or None) for index, group in enumerate(groups)]
    rates = {f"lr/{name}": float(group["lr"]) for name, group in zip(names, groups, strict=True) if name}
    return {"lr": float(groups[0]["lr"]), **rates}


def _step(engine: Any, settings: EngineSettings, ranks: Ranks, loss: float) -> float:
    """Returns the gradient's norm before clipping, or NaN if the update is skipped."""
    if settings.zero_stage == 0 and settings.precision == "fp32":
        # Here alone DeepSpeed neither measures the gradient nor keeps a broken one from the weights.
        norm = _gradient_norm(engine.module, ranks)
        if math.isfinite(loss + norm):
            engine.step()
            return norm
        engine.zero_grad()
        engine.global_steps += 1
    else:
        engine.step()
        if engine.was_step_applied():
            return float(engine.get_global_grad_norm())
    engine.lr_scheduler.step()  # so that the rate depends on the step alone
    return math.nan


def _gradient_norm(model: torch.nn.Module, ranks: Ranks) -> float:
    def square(sharded: bool) -> float:
        parts: list[Tensor] = [p.grad for p in model.parameters() if p.grad is not None and is_sharded(p) == sharded]
        return float(torch.nn.utils.get_total_norm(parts)) ** 2

    if ranks.shards == 1:
        return math.sqrt(square(True) + square(False))
    return math.sqrt(ranks.totals([square(True) * ranks.shards + square(False)])[0] / ranks.data_size)


def _culprits(engine: Any, suspects: list[Batch], empty: Batch, ranks: Ranks) -> list[str]:
    """Tries each row of the micro-batches alone. If none fails then, as with dropout, all of them are named."""
    singles = [single for suspect in suspects for single in suspect.split(1, suspect.tokens)]
    found: list[str] = []
    with torch.no_grad(), undisturbed(ranks.device):
        for single in evened(singles, empty, ranks):
            if not all(total.isfinite() for total in engine(single).losses.values()):
                found += single.origins
    return found or [origin for suspect in suspects for origin in suspect.origins]


def _named(origins: list[str], ranks: Ranks) -> str:
    names = list(dict.fromkeys(origin for theirs in ranks.gather(origins) for origin in theirs))
    more = f" and {len(names) - _ROWS_NAMED:,} more rows" if len(names) > _ROWS_NAMED else ""
    return ", ".join(names[:_ROWS_NAMED]) + more

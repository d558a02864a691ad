"""The bookkeeping of one optimizer update: what its loss is divided by, whether it may be applied, and its metrics.

The forward pass, the backward pass and the step themselves are in `DeepSpeedAgent.train_model`.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from anytune.agent.dataloader import LoadedBatch, pad_micro_batches
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.random_state import fork_rng
from anytune.agent.engine.config import EngineSettings
from anytune.agent.engine.startup import dynamic_loss_scaler
from anytune.agent.objectives.base import MetricSums, Objective, mean_metrics
from anytune.console import log
from anytune.models.inventory import is_sharded
from anytune.models.protocol import Batch, Forward, StepOutput

_MAX_ROWS_NAMED = 64


class Update:
    """An update in progress. Every rank adds the same number of micro-batches, and then finishes it."""

    def __init__(
        self,
        engine: Any,
        settings: EngineSettings,
        ranks: Ranks,
        objective: Objective,
        counts: Mapping[str, float],
        micro_batches: int,
        loaded: LoadedBatch | None = None,
    ) -> None:
        """`counts` holds each loss term's count over the whole update, on all ranks."""
        self._engine, self._ranks, self._objective, self._counts = engine, ranks, objective, counts
        # Only here does DeepSpeed neither measure the gradient nor keep a non-finite one from the weights.
        self._checks_gradient = settings.zero_stage == 0 and settings.precision == "fp32"
        self._timer = PhaseTimer(ranks.device, {"data": 0.0} if loaded is None else loaded.seconds)
        self.timing = self._timer.timing
        self._added: list[tuple[Batch, Tensor]] = []
        self._first_sums = MetricSums() if loaded is None else loaded.sums
        self._sums = MetricSums()
        self._sums.include(self._first_sums)
        self._passes_left = objective.passes
        self._engine_steps = engine.global_steps
        self._rates, self._gradient_norm = learning_rates(engine), math.nan
        self._scaler = dynamic_loss_scaler(engine)
        self._first_scale = self._scale = self._scaler.cur_scale if self._scaler else 1.0

        self.waiting = deque[Batch]()
        """The micro-batches that have been given, and have yet to run."""
        self.remaining = micro_batches
        self.latest = MetricSums()
        """The sums of the last micro-batch alone."""
        self.has_failed = False
        """Whether an exception left gradients in the engine. DeepSpeed cannot drop them under every ZeRO stage."""
        self.metrics = {"loss": math.nan, **self._rates}
        """The same on every rank."""
        self.rank_metrics: dict[str, float] = {}
        self.fault: str | None = None
        """Why the update was skipped. An overflow that a lower fp16 loss scale may cure is not a fault."""

    @contextmanager
    def running(self) -> Iterator[None]:
        """Marks the update as failed if the block raises."""
        self.has_failed = True
        yield
        self.has_failed = False

    def add(self, micro_batch: Batch, output: StepOutput) -> Tensor:
        """Returns the loss for `engine.backward`: each summed term, divided by its count over the whole update."""
        loss: Any = sum(total / max(self._counts[name], 1) for name, total in output.losses.items())
        self.latest = MetricSums.of(output, self._objective.counts(micro_batch))
        self._sums.include(self.latest)
        self._added.append((micro_batch, loss.detach()))
        self.remaining -= 1
        # DeepSpeed averages gradients over the ranks, and each rank's loss is already its share of the mean.
        # It checks only the gradients, so `0 * loss` passes a non-finite loss on to them.
        return loss * (self._ranks.dp_size + 0 * loss.detach())

    def can_step(self) -> bool:
        """Returns whether the gradients may go to `engine.step`. They are already the same on every rank."""
        if not self._checks_gradient:
            return True
        self._gradient_norm = _gradient_norm(self._engine.module, self._ranks)
        return math.isfinite(self._gradient_norm)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Goes around `engine.step`. If the objective has more passes to make, the step and its schedule stay."""
        engine = self._engine
        if self._passes_left == 1:
            yield
            return
        scheduler, engine.lr_scheduler = engine.lr_scheduler, None
        try:
            yield
        finally:
            engine.lr_scheduler = scheduler
        if engine.was_step_applied():
            engine.global_steps -= 1
            self._passes_left -= 1
            self._queue_again()

    def retry_after_overflow(self) -> None:
        """If the fp16 gradients overflowed, queues the micro-batches again, to run at half the loss scale."""
        engine = self._engine
        if engine.was_step_applied() or not self._can_lower_loss_scale():
            return
        if not math.isfinite(self._sums.metrics(self._ranks)["loss"]):
            return
        # DeepSpeed has dropped the gradients, and counted a step. With hysteresis, it has kept the scale.
        engine.global_steps -= 1
        engine.skipped_steps -= 1
        self._scaler.cur_scale = self._scale = max(self._scale / 2, self._scaler.min_scale)
        self._queue_again()

    def _queue_again(self) -> None:
        self.waiting.extend(micro_batch for micro_batch, _ in self._added)
        self.remaining, self._added, self._sums = len(self.waiting), [], MetricSums()
        self._sums.include(self._first_sums)

    def finish(self, forward: Forward, all_gather_object: Callable[[Any], list[Any]], retries_rows: bool) -> None:
        """Completes the metrics. With `retries_rows`, the rows behind a non-finite loss are run again one by one."""
        engine, ranks = self._engine, self._ranks
        if not self._added:
            skip_step(engine)
            self.metrics["tokens_per_second"] = 0.0
            return

        gradient_norm = math.nan
        if engine.global_steps == self._engine_steps:
            engine.zero_grad()
            skip_step(engine)
        elif not engine.was_step_applied():
            engine.lr_scheduler.step()  # so that the learning rate depends on the step alone
        elif self._checks_gradient:
            gradient_norm = self._gradient_norm
        else:
            gradient_norm = float(engine.get_global_grad_norm())

        local: dict[str, float] = {"tokens": sum(int(micro_batch.tokens) for micro_batch, _ in self._added)}
        local |= {f"time/{phase}": seconds for phase, seconds in self._timer.seconds().items()}
        self.rank_metrics = {"rows": sum(len(micro_batch.origins) for micro_batch, _ in self._added), **local}
        totals, measured = zip(*all_gather_object([self._sums.totals(), local]), strict=True)
        self.metrics = mean_metrics(totals, ranks.tp_size) | self._rates | {"grad_norm": gradient_norm}
        means = {name: sum(values[name] for values in measured) / len(measured) for name in local}
        tokens = means.pop("tokens") * ranks.dp_size
        if tokens:
            self.metrics["tokens_per_second"] = tokens / sum(means.values())
        self.metrics |= means

        if math.isnan(gradient_norm):
            self._explain_skip(forward, retries_rows)
        if self._scale < self._first_scale:
            self._settle_loss_scale()

    def _can_lower_loss_scale(self) -> bool:
        return self._scaler is not None and self._scale > self._scaler.min_scale

    def _settle_loss_scale(self) -> None:
        """Chooses the next update's loss scale, after this one has been retried."""
        step = self._engine.global_steps
        if not self.fault:
            log.info(f"step {step} overflowed in fp16, and ran again with a loss scale of {self._scale:g}")
        # The scale takes thousands of steps to grow back, and small gradients vanish meanwhile. So one odd batch may
        # lower it only by half, as in DeepSpeed. The first step is different, as the scale starts too high by design.
        if self.fault or step > 1:
            self._scaler.cur_scale = max(self._first_scale / 2, self._scaler.min_scale)

    def _explain_skip(self, forward: Forward, retries_rows: bool) -> None:
        if not math.isfinite(self.metrics["loss"]):
            suspects = [micro_batch for micro_batch, loss in self._added if not loss.isfinite()]
            culprits = self._failing_rows(suspects, forward) if retries_rows else []
            # With dropout, no row may fail a second time.
            culprits = culprits or [origin for suspect in suspects for origin in suspect.origins]
            self.fault = f"the loss is not finite for {_list_rows(culprits, self._ranks)}"
        elif self._can_lower_loss_scale():
            log.warning(
                f"step {self._engine.global_steps} is skipped, and its samples are not trained on: the gradients "
                f"overflowed in fp16 with a loss scale of {self._scale:g}. To skip fewer steps, lower "
                "fp16.initial_scale_power in the DeepSpeed config"
            )
        else:
            origins = [origin for micro_batch, _ in self._added for origin in micro_batch.origins]
            self.fault = f"the gradient is not finite for the batch of {_list_rows(origins, self._ranks)}"

    def _failing_rows(self, suspects: list[Batch], forward: Forward) -> list[str]:
        singles = [single for suspect in suspects for single in suspect.split(1, suspect.tokens)]
        failing: list[str] = []
        with torch.no_grad(), fork_rng(self._ranks.device):
            for single in pad_micro_batches(singles, self._added[0][0], self._ranks):
                if not all(total.isfinite() for total in self._objective(forward, single).losses.values()):
                    failing += single.origins
        return failing


class PhaseTimer:
    """Measures the seconds spent in each phase of an update."""

    def __init__(self, device: torch.device, earlier_seconds: Mapping[str, float]) -> None:
        self._device, self._earlier_seconds = device, earlier_seconds
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = self._now()
        yield
        self._spans.append((phase, start, self._now()))

    def seconds(self) -> dict[str, float]:
        is_on_gpu = self._device.type == "cuda"
        if is_on_gpu:
            self._now().synchronize()
        totals = {**self._earlier_seconds, "forward": 0.0, "backward": 0.0, "optimizer": 0.0}
        for phase, start, end in self._spans:
            totals[phase] += start.elapsed_time(end) / 1000 if is_on_gpu else end - start
        return totals

    def _now(self) -> Any:
        """On a GPU, returns a CUDA event, so that the host need not synchronize between phases."""
        if self._device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))


def skip_step(engine: Any) -> None:
    """Counts a step that changed no weights, so that the learning rate depends on the step alone."""
    engine.global_steps += 1
    engine.lr_scheduler.step()


def learning_rates(engine: Any) -> dict[str, float]:
    groups = engine.optimizer.param_groups
    rates = {"lr": float(groups[0]["lr"])}
    for index, group in enumerate(groups):
        name = group.get("component", index)
        if name:
            rates[f"lr/{name}"] = float(group["lr"])
    return rates


def _gradient_norm(model: torch.nn.Module, ranks: Ranks) -> float:
    squares = {}
    for sharded in (True, False):
        gradients = [p.grad for p in model.parameters() if p.grad is not None and is_sharded(p) == sharded]
        squares[sharded] = float(torch.nn.utils.get_total_norm(gradients)) ** 2
    if ranks.tp_size == 1:
        return math.sqrt(squares[True] + squares[False])
    return math.sqrt(ranks.all_reduce_values([squares[True] * ranks.tp_size + squares[False]])[0] / ranks.dp_size)


def _list_rows(origins: list[str], ranks: Ranks) -> str:
    names = list(dict.fromkeys(origin for gathered in ranks.all_gather_object(origins) for origin in gathered))
    listed = ", ".join(names[:_MAX_ROWS_NAMED])
    if len(names) > _MAX_ROWS_NAMED:
        listed += f" and {len(names) - _MAX_ROWS_NAMED:,} more rows"
    return listed

"""Reports progress: the bar, log lines, and which steps go to the log files."""

import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from anytune.agent.checkpointer import TrainState
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.logs.files import NO_ROOM, LogFiles
from anytune.agent.run_plan import RunPlan
from anytune.console import log
from anytune.data.problems import Problem
from anytune.errors import plural
from anytune.io.background import BackgroundWriter
from anytune.io.paths import StoragePath
from anytune.options import TrainOptions

VALIDATION = "val/"
_OBJECTIVES_METRICS = {
    "reward/chosen": ", chosen reward {:.3f}",  # the margin can rise while both answers grow less likely
    "reward/margin": ", margin {:.3f}",
    "reward/accuracy": ", {:.0%} of pairs right",
    "reward": ", reward {:.3f}",
    "reward_std": " ± {:.3f}",
    "reply_tokens": ", {:.1f} tokens a reply",
    "no_signal": ", {:.0%} of groups without signal",
}


def log_folder_of(options: TrainOptions) -> StoragePath | None:
    if options.log_path:
        return StoragePath.of(options.log_path)
    return StoragePath.of(options.save_path) / "log" if options.save_path else None


def print_or_warn(text: str) -> None:
    """Standard output is often a log file, whose disk may be full."""
    try:
        print(text, flush=True)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        log.warning(f"cannot write to standard output: {error.strerror}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again


def advance(bar: tqdm | None, metrics: dict[str, float]) -> None:
    if bar is not None:
        bar.set_postfix_str(_summary(metrics), refresh=False)
        bar.update()


def _summary(metrics: dict[str, float]) -> str:
    summary = f"loss {metrics['loss']:.4f}"
    if "accuracy" in metrics:
        summary += f", token accuracy {metrics['accuracy']:.1f}%"
    for name, text in _OBJECTIVES_METRICS.items():
        if name in metrics:
            summary += text.format(metrics[name])
    return summary


class Progress:
    def __init__(self, plan: RunPlan, state: TrainState, ranks: Ranks, writer: BackgroundWriter) -> None:
        self._plan, self._state, self._ranks, self._writer = plan, state, ranks, writer
        self._unlisted: list[tuple[int, Problem]] = []
        self._start: tuple[float, int] | None = None  # the time and the step of this process's first update
        self.files: LogFiles | None = None
        self.rank_metrics: dict[str, float] = {}
        """This rank's own measurements of the latest update."""
        self.seconds: dict[str, float] = defaultdict(float)
        """Time spent, by activity."""
        self.take_examples: Callable[[], Sequence[dict[str, Any]]] = list
        """Returns the replies that the objective has for the log."""

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[activity] += time.monotonic() - start

    @property
    def has_started(self) -> bool:
        return self._start is not None

    def announce(self) -> None:
        settings, ranks, rows = self._plan.settings, self._ranks, self._plan.data.rows
        data = "a stream" if rows is None else plural(rows, "row")
        if self._plan.options.val_split:
            data += f", with {self._plan.val.rows:,} held out"
        steps = f"{plural(settings.total_steps, 'step')} of {settings.batch_size}"
        if settings.is_open_ended:
            every = self._plan.options.val_steps
            steps = f"steps of {settings.batch_size} for as long as validation, every {every} steps, improves"
        if self._plan.options.objective != "supervised":
            data += f", by {self._plan.options.objective}"
        log.info(
            f"training on {data}: {steps}, "
            f"lr {settings.lr:g} after {settings.warmup_steps} to warm up; "
            f"{plural(ranks.world_size, f'{ranks.device.type} rank')}, ZeRO-{settings.zero_stage}, {settings.precision}"
        )
        if self._state.step >= settings.total_steps:
            remedy = "give a number of epochs" if settings.plateau_step else "raise epochs or max_steps"
            log.info(f"the run is already at its end; {remedy} to train on")

    def start(self) -> None:
        """Opens the log files at the first update and no sooner, so that a refused run leaves old logs untouched."""
        if self._start is None:
            self._ranks.run_together(self._open_files)
            self._start = time.monotonic(), self._state.step
            self.list_bad_rows([])

    def _open_files(self) -> None:
        options, rank = self._plan.options, self._ranks.rank
        place = log_folder_of(options)
        if place and (rank == 0 or options.log_each_rank):
            self.files = LogFiles(place, rank, options.log_each_rank, self._state.step, self._writer)

    def should_log(self, metrics: dict[str, float]) -> bool:
        step, plan = self._state.step, self._plan
        has_validation = any(name.startswith(VALIDATION) for name in metrics)
        return step % plan.options.logging_step == 0 or step == plan.settings.total_steps or has_validation

    def log_step(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            if name.startswith("time/"):
                self.seconds[name.removeprefix("time/")] += value
        if not self.should_log(metrics) or self._start is None:
            return

        step, total = self._state.step, self._plan.settings.total_steps
        start_time, start_step = self._start
        seconds_per_step = (time.monotonic() - start_time) / max(1, step - start_step)
        remaining = tqdm.format_interval(seconds_per_step * max(0, total - step))
        shown = {name: value for name, value in metrics.items() if name == "val/loss" or not math.isnan(value)}
        terms = [f"{name.removeprefix('loss/')} {shown[name]:.3f}" for name in shown if name.startswith("loss/")]
        scores = [f"{name.removeprefix(VALIDATION)} {shown[name]:.4f}" for name in shown if name.startswith(VALIDATION)]
        summary = _summary(metrics)
        if terms:
            summary += f" ({', '.join(terms)})"
        summary += f", lr {metrics['lr']:.2e}"
        if "tokens_per_second" in metrics:
            summary += f", {metrics['tokens_per_second']:,.0f} tokens/s"
        if self._plan.settings.is_open_ended:
            log.info(f"step {step} (epoch {step / self._plan.steps_per_epoch:.1f}): {summary}")
        else:
            log.info(f"step {step}/{total} ({step / total:.0%}): {summary}, {remaining} remaining")
        if scores:
            log.info(f"validation: {', '.join(scores)}")
        examples = self.take_examples()
        if examples:
            log.info(f"for example: {examples[-1]['prompt'][-80:]!r} -> {examples[-1]['reply'][:120]!r}")

        if self.files:
            self.files.list_replies(step, examples)
            self.files.write(step, metrics, self.rank_metrics)
        if step == total:
            self.upload()

    def list_bad_rows(self, problems: Sequence[Problem]) -> None:
        if self._ranks.rank == 0:
            self._unlisted += [(self._state.step + 1, problem) for problem in problems]
            if self.files:
                self.files.list_bad_rows(self._unlisted)
                self._unlisted = []

    def upload(self) -> None:
        """Brings logs at a URL up to date, in the background. Call it before a save, so no checkpoint is ahead."""
        if self.files:
            self.files.upload()

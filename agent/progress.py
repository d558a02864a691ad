"""Progress for people and for programs: the bar, log lines, metrics.jsonl and TensorBoard."""

import json
import math
import time
from itertools import count
from pathlib import Path
from typing import Any

from tqdm import tqdm

from anytune.agent.plan import RunPlan
from anytune.agent.ranks import Ranks
from anytune.console import log
from anytune.errors import AnytuneError

METRICS = "metrics.jsonl"


class Progress:
    def __init__(self, plan: RunPlan, ranks: Ranks) -> None:
        options = plan.options
        self.total_steps, self.every, self.ranks = plan.settings.total_steps, options.logging_step, ranks
        self.folder = options.log_path or (options.save_path and options.save_path / "log")
        self._files: _MetricFiles | None = None
        self._started: float | None = None

    def start(self) -> None:
        """Call before each update. Files are opened only at the first, so a run that is refused disturbs no logs."""
        if self._started is None:
            self.ranks.on_first(self._open_files)
            self._started = time.monotonic()

    def _open_files(self) -> None:
        self._files = _MetricFiles(self.folder) if self.folder else None

    def record(self, step: int, figures: dict[str, float], bar: tqdm | None) -> None:
        summary = f"loss {figures['loss']:.4f}"
        if "accuracy" in figures:
            summary += f", token accuracy {figures['accuracy']:.1f}%"
        if bar is not None:
            bar.set_postfix_str(summary, refresh=False)
            bar.update()
        if step % self.every and step != self.total_steps:
            return
        elapsed = time.monotonic() - (self._started or 0)
        remaining = tqdm.format_interval(elapsed / step * max(0, self.total_steps - step))
        log.info(
            f"step {step}/{self.total_steps} ({step / self.total_steps:.0%}): {summary}, lr {figures['lr']:.2e}, "
            f"{figures['tokens_per_second']:,.0f} tokens/s, {remaining} remaining"
        )
        if self._files:
            self._files.write(step, figures)


class _MetricFiles:
    def __init__(self, folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow, and needed on one rank only

        self.path = folder / METRICS
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and self.path.stat().st_size:
                # An earlier run's figures are kept, but not mixed with these.
                self.path.rename(next(old for n in count(1) if not (old := folder / f"metrics-{n}.jsonl").exists()))
            self.path.touch()
            self.board: Any = SummaryWriter(str(folder), purge_step=1)
        except OSError as error:
            raise AnytuneError(f"cannot write to log_path {folder}: {error.strerror}") from error

    def write(self, step: int, figures: dict[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        try:
            with self.path.open("a") as file:
                file.write(json.dumps({"step": step, **dict.fromkeys(figures), **finite}) + "\n")
            for name, value in finite.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()
        except OSError as error:
            log.warning(f"cannot write the figures of step {step} to {self.path.parent}: {error.strerror}")

"""Running contenders in turn, each in a new process, and comparing what they wrote down."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from anytune.console import table

HERE = Path(__file__).parent.absolute()
_QUIET = {
    "PYTHONDONTWRITEBYTECODE": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_DISABLED": "true",
    "PYTHONPATH": str(HERE),
}


@dataclass
class Contender:
    name: str
    words: Sequence[object]
    """The command, in which FOLDER stands for the folder of its job."""
    is_cold: bool = False
    results: list[dict[str, Any]] = field(default_factory=list)

    def run(self, job: dict[str, Any], root: Path, is_offline: bool = True) -> dict[str, Any]:
        """Offline, the hub's latency is no part of the start-up."""
        for used in (folder := root / "run", *[root / "cache/features"] * self.is_cold):
            shutil.rmtree(used, ignore_errors=True)
        folder.mkdir()
        hook = {"class": f"{HERE / 'with_anytune.py'}:Timing", "folder": str(folder)}
        own: dict[str, Any] = {"save_path": str(folder / "saved"), "cache_dir": str(root / "cache"), "hooks": [hook]}
        own["report_samples"] = 0  # they come after the timed steps, and would only lengthen the wait
        (folder / "job.json").write_text(json.dumps(job | own))
        launch = time.time()
        output_of([str(word).replace("FOLDER", str(folder), 1) for word in self.words], is_offline)
        result = json.loads((folder / "result.json").read_text())
        return result | {name: result[name] - launch for name in ("first_start", "first_end")}

    def median(self, name: str) -> float:
        return median(result[name] for result in self.results)


def ours(name: str = "anytune", is_cold: bool = False) -> Contender:
    return Contender(name, [sys.executable, "-m", "anytune", "train", "--config", "FOLDER/job.json"], is_cold)


def plain_loop() -> Contender:
    return Contender("plain loop", [sys.executable, HERE / "with_plain_loop.py", "FOLDER"])


def output_of(words: list[str], is_offline: bool) -> str:
    done = subprocess.run(
        words, env=os.environ | _QUIET | {"HF_HUB_OFFLINE": str(int(is_offline))}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def planned_peak(root: Path) -> float:
    """What `anytune plan` predicts for the job that ran last."""
    plan = json.loads(
        output_of(
            [sys.executable, "-m", "anytune", "plan", "--config", str(root / "run/job.json"), "--json"], is_offline=True
        )
    )
    return next(row["bytes"] for row in plan["memory"] if (row["preset"], row["ranks"]) == ("zero2", 1))


def compete(contenders: list[Contender], job: dict[str, Any], root: Path, rounds: int) -> None:
    """In turn, so that a machine whose speed drifts treats all alike."""
    for number in range(1, rounds + 1):
        for contender in contenders:
            contender.results.append(result := contender.run(job, root))
            print(f"  round {number}, {contender.name}: {result['seconds']:.1f} s", file=sys.stderr, flush=True)


def standings(contenders: list[Contender], least_seconds: dict[str, float]) -> str:
    """Medians. Ratios are the fastest rival's figure over that of the row."""
    rival = min(
        (one for one in contenders if not one.name.startswith("anytune")), key=lambda one: one.median("seconds")
    )
    columns = {"seconds": ("training", 1, "s"), "peak": ("peak memory", 1e9, "GB")}
    columns |= {"first_start": ("launch to step 1", 1, "s"), "first_end": ("to its end", 1, "s")}
    lines = [["", *(title for title, _, _ in columns.values()), "of peak rate", "first, last loss"]]
    for one in contenders:
        cells = [
            f"{one.median(name) / scale:.{1 + (unit == 'GB')}f} {unit} ({rival.median(name) / one.median(name):.1f}x)"
            for name, (_, scale, unit) in columns.items()
        ]
        least, losses = least_seconds["warm" if one.name.endswith("warm") else "cold"], one.results[0]["losses"]
        lines.append([one.name, *cells, f"{least / one.median('seconds'):.0%}", f"{losses[0]:.4f}, {losses[-1]:.4f}"])
    return table(lines)


def loss_gaps(one: Contender, other: Contender) -> str:
    """Step by step, since training magnifies rounding: a wrong result shows in the first steps."""
    pairs = zip(one.results[0]["losses"], other.results[0]["losses"], strict=True)
    return f"the losses differ by {' '.join(f'{abs(a - b):.0e}' for a, b in pairs)}"

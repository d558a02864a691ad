"""What the examples on public data share."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median
from typing import Any

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parse_arguments(description: str | None, inside: str) -> tuple[Path, list[str]]:
    """Returns the user's clone, which must have the folder `inside`, and any further flags for `anytune train`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path, help="the folder of your clone of the data")
    arguments, flags = parser.parse_known_args()
    if not (arguments.clone / inside).is_dir():
        parser.error(f"{arguments.clone} has no folder {inside}, so it is not a clone of that repository")
    return arguments.clone, flags


def anytune(*words: object) -> float:
    """Prints a command, runs it, and prints how long it took. Returns the seconds."""
    arguments, started = [str(word) for word in words], time.monotonic()
    print(f"$ anytune {shlex.join(arguments)}", flush=True)
    failure = subprocess.call([sys.executable, "-m", "anytune", *arguments])
    if failure:
        sys.exit(failure)
    seconds = time.monotonic() - started
    print(f"took {seconds / 60:.1f} minutes\n", flush=True)
    return seconds


def read_lines(path: str | Path) -> list[Any]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def write_lines(path: Path, rows: Iterable[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def seconds_per_step(command: list[Any]) -> float:
    """Times a few steps of a training command. A run that is sized by this gets its start-up for free."""
    with tempfile.TemporaryDirectory() as folder:
        anytune(*command, "--max_steps", 7, "--logging_step", 1, "--report_samples", 0, "--save_path", folder)
        lines = read_lines(f"{folder}/log/metrics.jsonl")
    return median(sum(line[f"time/{part}"] for part in ("data", "forward", "backward", "optimizer")) for line in lines)

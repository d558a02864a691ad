"""Kills a run with SIGKILL at random moments, resumes it each time, and compares its end with an unbroken run's.

    python benchmarks/kill_and_resume.py --kills 30

It uses the tiny models of the tests' fixture, with dropout on. Every third kill is aimed at a save.
"""

import argparse
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

FIXTURE = Path(__file__).absolute().parent.parent / "tests" / "fixtures" / "format-1"
SETTINGS = "--epochs 8 --batch_size 3 --lora_dropout 0.2 --logging_step 1 --save_steps 2 --keep_last 2 --resume auto"
TIME_LIMIT = 200


def start(run: Path, ranks: int) -> subprocess.Popen[bytes]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {port}"
    command = [sys.executable, *(launcher.split() if ranks > 1 else []), "-m", "anytune", "train", *SETTINGS.split()]
    command += ["--config", "run.yaml", "--save_path", str(run), "--cache_dir", str(run.parent / "cache")]
    with run.with_suffix(".txt").open("ab") as output:
        return subprocess.Popen(command, cwd=FIXTURE, stdout=output, stderr=output)


def kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def finish(run: Path, ranks: int) -> None:
    process = start(run, ranks)
    try:
        if process.wait(TIME_LIMIT):
            sys.exit(f"{run.name} failed:\n{run.with_suffix('.txt').read_text()}")
    finally:
        if process.poll() is None:
            kill(process)


def logged(run: Path) -> list[str]:
    with suppress(FileNotFoundError):
        return (run / "log" / "metrics.jsonl").read_text().splitlines()
    return []


def is_saving(run: Path) -> bool:
    return any(draft.is_dir() for draft in run.glob(".*.partial"))


def outcome(run: Path) -> object:
    """The weights and optimizer state by their checksums, every loss, and what the folder holds."""
    files = json.loads((run / "last" / "manifest.json").read_text())["files"]
    curve = [[line["step"], line["loss"], line.get("val/loss")] for line in map(json.loads, logged(run))]
    listing = sorted(path.name for path in run.iterdir()), (run / "best").resolve().name
    return files["delta.safetensors"], files["resume.safetensors"], curve, listing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    chance, same, in_saves = random.Random(args.seed), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        finish(unbroken := Path(folder, "unbroken"), args.ranks)
        for number in range(1, args.kills + 1):
            run, steps = Path(folder, f"kill-{number}"), chance.randrange(1, len(logged(unbroken)) - 3)
            process, deadline = start(run, args.ranks), time.monotonic() + TIME_LIMIT
            while len(logged(run)) < steps or (number % 3 == 1 and not is_saving(run)):
                if process.poll() is not None or time.monotonic() > deadline:
                    kill(process)
                    sys.exit(f"{run.name} was over before its kill:\n{run.with_suffix('.txt').read_text()}")
                time.sleep(0.0005)
            time.sleep(0 if number % 3 == 1 else chance.uniform(0, 0.05))
            kill(process)
            moment = f"after step {len(logged(run))}{', during a save' * is_saving(run)}"
            in_saves += is_saving(run)
            is_valid = not (run / "last").is_symlink() or (run / "last" / "manifest.json").is_file()
            finish(run, args.ranks)
            same += (is_same := is_valid and outcome(run) == outcome(unbroken))
            print(f"kill {number}, {moment}: {'the same end' if is_same else 'ANOTHER END'}", flush=True)
    print(f"{same} of {args.kills} runs came to the same end; {in_saves} were killed during a save")
    sys.exit(same < args.kills)


if __name__ == "__main__":
    main()

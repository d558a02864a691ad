"""Times anytune against TRL, and against a plain loop where TRL cannot do the job. Run it as `make bench`."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from contest import Contender, compete, loss_gaps, ours, plain_loop, planned_peak, processor_name, standings, trl
from floor import peak_rate, work_of
from workloads import WORKLOADS

# TRL's fastest that were found. It packs the 64 chats into 28 rows, so 4 of those make about as many updates as ours.
_ROW_BY_ROW: dict[str, object] = {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
_TRL_SETTINGS: dict[str, dict[str, dict[str, object]]] = {
    "T": {"TRL, tuned": _ROW_BY_ROW},
    "V": {"TRL": {}},
    "D": {"TRL": {}},  # it cannot precompute the reference's log-probabilities for images
}
# A processor with AVX-512 runs everything a second time without it. torch, oneDNN and MKL read these as they load.
_HELD_TO_AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def contenders_for(name: str, trl_python: str, trl_settings: list[dict[str, object]] | None) -> list[Contender]:
    own = [ours()] if name == "T" else [ours("anytune, cold", is_cold=True), ours("anytune, warm")]
    if name not in _TRL_SETTINGS:
        return [*own, plain_loop()]
    tried = {f"TRL {json.dumps(one)}": one for one in trl_settings} if trl_settings else _TRL_SETTINGS[name]
    return own + [trl(label, trl_python, settings) for label, settings in tried.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl_python", required=True, help="The Python of an environment that has TRL.")
    parser.add_argument("--trl_settings", type=json.loads, nargs="+", help="Others to try, each a JSON object.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    rate = peak_rate(torch.float32)
    print(f"{processor_name()}, fp32, at most {rate / 1e9:,.0f} GFLOPS; medians of {args.rounds}")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder)
            job = WORKLOADS[name](root) | {"precision": "fp32"}
            # This downloads, and makes what anytune notes once about a model.
            ours().run(job | {"max_steps": 1}, root, is_offline=False)
            contenders = contenders_for(name, args.trl_python, args.trl_settings)
            compete(contenders, job, root, args.rounds)
            print(f"\n{name}: {WORKLOADS[name].__doc__}\n{standings(contenders, work_of(job), rate)}")
            planned, measured = planned_peak(root), contenders[0].median("peak")
            print(f"anytune plan predicts {planned / 1e9:.2f} GB ({planned / measured - 1:+.0%})", flush=True)
            if name not in _TRL_SETTINGS:
                print(loss_gaps(contenders[0], contenders[-1]))

    if torch.backends.cpu.get_cpu_capability() == "AVX512" and not torch.cuda.is_available():
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | _HELD_TO_AVX2)


if __name__ == "__main__":
    main()

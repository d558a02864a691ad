"""Times anytune against TRL, and against a plain loop where TRL cannot do the job. Run it as `make bench`."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from contest import HERE, Contender, compete, loss_gaps, ours, plain_loop, planned_peak, standings
from floor import operations, peak_rate
from workloads import WORKLOADS

# TRL's fastest that were found. It packs the 64 chats into 28 rows, so 4 of those make about as many updates as ours.
_ROW_BY_ROW: dict[str, object] = {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
_TRL_SETTINGS: dict[str, dict[str, dict[str, object]]] = {
    "T": {"TRL, tuned": _ROW_BY_ROW, "TRL, batch 8": {"packing": True}},
    "V": {"TRL": {}},
}


def contenders_for(name: str, trl_python: str, trl_settings: list[dict[str, object]] | None) -> list[Contender]:
    own = [ours()] if name == "T" else [ours("anytune, cold", is_cold=True), ours("anytune, warm")]
    if name not in _TRL_SETTINGS:
        return [*own, plain_loop()]
    tried = {f"TRL {json.dumps(one)}": one for one in trl_settings} if trl_settings else _TRL_SETTINGS[name]
    return own + [
        Contender(label, [trl_python, HERE / "with_trl.py", "FOLDER", json.dumps(one)]) for label, one in tried.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl_python", required=True, help="The Python of an environment that has TRL.")
    parser.add_argument("--trl_settings", type=json.loads, nargs="+", help="Others to try, each a JSON object.")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rate = peak_rate(torch.float32)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} threads"
    print(f"{device}, fp32, at most {rate / 1e9:,.0f} GFLOPS; medians of {args.rounds}")
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            job = WORKLOADS[name](root := Path(folder)) | {"precision": "fp32"}
            least = {cache: count / rate for cache, count in operations(job).items()}
            # This downloads, and makes what anytune notes once about a model.
            ours().run(job | {"max_steps": 1}, root, is_offline=False)
            compete(contenders := contenders_for(name, args.trl_python, args.trl_settings), job, root, args.rounds)
            print(f"\n{name}: {WORKLOADS[name].__doc__}\n{standings(contenders, least)}")
            planned, measured = planned_peak(root), contenders[0].median("peak")
            print(f"anytune plan predicts {planned / 1e9:.2f} GB ({planned / measured - 1:+.0%})", flush=True)
            if name not in _TRL_SETTINGS:
                print(loss_gaps(contenders[0], contenders[-1]))


if __name__ == "__main__":
    main()

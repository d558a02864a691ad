"""The command line. Anything slow to import is imported after the flags have been checked."""

import gc
import io
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from typing import Any

from anytune import __version__
from anytune.agent.arguments import resolve_options
from anytune.agent.checkpoints.reading import find_checkpoint
from anytune.agent.stages import read_stages, unstarted
from anytune.config import merge
from anytune.console import is_first_rank
from anytune.errors import AnytuneError, plural, suggestion
from anytune.flags import Parser
from anytune.options import MODALITIES, Planning, Recipe, Sampling, TrainOptions

_CHECKPOINT_HELP = "A checkpoint's folder or URL, or a run's save_path for its last checkpoint."
_CONFIG_HELP = "A YAML or JSON file whose keys are the flags of anytune train. Flags win over it."
_RELOCATIONS = ("model", "llm", "encoders", "decoders", "retrieval_encoder", "precision", "trust_remote_code")
# Imports make a million objects that stay, and Python would look for garbage among them after every 700.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_OF_PREDICT = ("prompt", "system", "output", "help")
_READING = (
    *("media_root", "columns", "ignore_columns", "stage", "pair_direction", "pair_prompts"),
    *("skip_bad_rows", "max_row_bytes", "max_nesting", "encoders"),
)


def train(parser: Parser, arguments: Sequence[str]) -> None:
    """Train a model, and save its delta."""
    parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    parser.add_options(TrainOptions)
    values = parser.values(arguments)
    with _with_other_ranks():
        stages = read_stages(values)
        options = None if stages else resolve_options(values)
        needed = ("model" if options and options.is_own_model else "llm", "data", "save_path")
        if options and (missing := [f"--{name}" for name in needed if not getattr(options, name)]):
            parser.error(f"missing {', '.join(missing)}")

    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    from anytune.agent.launch import train_one, train_stages

    train_one(options) if options else train_stages(stages or [])


def _with_other_ranks() -> AbstractContextManager[None]:
    """One machine may lack a file that the others have, and they must not wait for it."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return nullcontext()
    from anytune.agent.failures import failing_together

    return failing_together()


def predict(parser: Parser, arguments: Sequence[str]) -> None:
    """Print a checkpoint's reply to a prompt, and write its media."""
    parser.usage = "%(prog)s CKPT --prompt TEXT [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help=_CHECKPOINT_HELP)
    parser.add_argument(
        "--prompt", metavar="TEXT", required=True, help="With a marker, such as <image>, for each file."
    )
    # A sense that a plug-in adds has a flag too, which its marker in the prompt makes known.
    marked = {name for word in arguments for name in re.findall(r"<([a-z][a-z0-9_]*)>", word)}
    flagged = {word[2:].partition("=")[0] for word in arguments if word.startswith("--")}
    senses = tuple(sorted((marked & flagged) - {*MODALITIES, *Sampling.model_fields, *_RELOCATIONS, *_OF_PREDICT}))
    for modality in (*MODALITIES, *senses):
        parser.add_argument(f"--{modality}", metavar="FILE", action="append", help=f"Once for each <{modality}>.")
    parser.add_argument("--system", metavar="TEXT", help="A system message to put first.")
    parser.add_argument("--output", metavar="FOLDER", help="Where the reply's media are written. (default: .)")
    parser.add_options(Sampling)
    parser.add_options(TrainOptions, only=_RELOCATIONS)
    values = merge(parser.values(arguments))
    sampling = Sampling(**_pick(values, Sampling.model_fields)).model_dump(exclude_unset=True)
    turns = [("system", values.get("system")), ("user", values["prompt"])]
    media = {f"{modality}s": values[modality] for modality in (*MODALITIES, *senses) if modality in values}
    row = {"messages": [{"role": role, "content": text} for role, text in turns if text is not None], **media}

    from anytune.data.formats.reader import parse_prompt

    parse_prompt(row, "the prompt", senses)  # before the wait for the model

    from anytune.agent.agent import DeepSpeedAgent
    from anytune.models.protocol import TunableModel

    agent = DeepSpeedAgent.from_checkpoint(values["checkpoint"], **_pick(values, _RELOCATIONS))
    if not isinstance(agent.model, TunableModel):
        print(agent.predict(row, **sampling))
        return
    for piece in agent.predict(row, stream=True, **sampling):
        if isinstance(piece, str):
            print(piece, end="", flush=True)
        else:
            print(f"\n{piece.save(_unused_name(Path(values.get('output', '')), piece.modality))}", end="", flush=True)
            if piece.source:
                print(f" (retrieved: {piece.source}, {piece.caption!r})", end="", file=sys.stderr, flush=True)
    print()


def _unused_name(folder: Path, modality: str) -> Path:
    names = (folder.expanduser() / f"{modality}-{number}" for number in count(1))
    return next(name for name in names if not any(name.parent.glob(f"{name.name}.*")))


def census(parser: Parser, arguments: Sequence[str]) -> None:
    """Count the parameters of a checkpoint's model, or of the model that flags describe."""
    parser.usage = "%(prog)s (CKPT | --llm X [options]) [--json]"
    parser.add_argument("checkpoint", metavar="CKPT", nargs="?", help=_CHECKPOINT_HELP)
    parser.add_argument("--json", action="store_true", help="Print JSON and not a table.")
    parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    parser.add_options(
        TrainOptions, only={*Recipe.model_fields, "precision", "init_from", "cache_dir", "trust_remote_code"}
    )
    values = merge(parser.values(arguments))
    checkpoint, as_json = values.pop("checkpoint", None), values.pop("json", False)
    if checkpoint and (extra := [name for name in values if name not in _RELOCATIONS]):
        parser.error(f"a checkpoint has its own model options, so --{extra[0]} cannot be given with one")
    if not checkpoint and not ((options := resolve_options(values)).llm or options.is_own_model):
        parser.error("give a checkpoint or --llm")

    from anytune.agent.agent import DeepSpeedAgent
    from anytune.agent.census import take_census
    from anytune.agent.factory import build_model

    model = DeepSpeedAgent.from_checkpoint(checkpoint, **values)._model if checkpoint else build_model(values)
    result = take_census(model)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)


def export(parser: Parser, arguments: Sequence[str]) -> None:
    """Write a checkpoint as a PEFT adapter, merged weights, one component, or a folder that needs nothing else."""
    parser.usage = "%(prog)s CKPT --output FOLDER (--format X | --component NAME) [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help=_CHECKPOINT_HELP)
    parser.add_argument("--output", metavar="FOLDER", required=True, help="A new or empty folder.")
    parser.add_argument("--format", choices=("adapter", "merged", "standalone"), help="What to write.")
    parser.add_argument("--component", metavar="NAME", help="Write the weights of this row of the census.")
    parser.add_options(TrainOptions, only=_RELOCATIONS)
    values = merge(parser.values(arguments))
    if ("format" in values) == ("component" in values):
        parser.error("give either --format or --component")
    if "://" in values["output"]:
        parser.error("--output should be a local folder")
    checkpoint, output = find_checkpoint(values["checkpoint"]), Path(values["output"]).expanduser().absolute()

    from anytune.agent import export

    export.export(checkpoint, output, values.get("format", ""), values.get("component"), _pick(values, _RELOCATIONS))
    print(output)


def plan(parser: Parser, arguments: Sequence[str]) -> None:
    """Predict a run's memory under each preset and the size of its checkpoints, without loading weights."""
    parser.usage = "%(prog)s --llm X [--data X] [options]"
    parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    parser.add_argument("--json", action="store_true", help="Print JSON, a line for each stage, and not a table.")
    parser.add_options(Planning)
    parser.add_options(TrainOptions)
    values = parser.values(arguments)
    as_json = values.pop("json", False)
    asked = Planning(**{name: values.pop(name) for name in Planning.model_fields if name in values})
    runs = _runs(values)
    if not all(options.llm or options.is_own_model for options in runs):
        parser.error("missing --llm")
    if asked.time and not all(options.data for options in runs):
        parser.error("--time needs --data")

    from anytune.agent.forecast import Forecast
    from anytune.agent.time_trial import estimate

    forecasts = [Forecast(options, asked.ranks, asked.gpu_gb) for options in runs]  # before any trial takes memory
    for number, (options, forecast) in enumerate(zip(runs, forecasts, strict=True), 1):
        trial = estimate(options, asked.time) if asked.time else None
        if is_first_rank() and as_json:
            print(
                json.dumps(forecast.to_dict() | ({"time": vars(trial) | {"seconds": trial.seconds}} if trial else {}))
            )
        elif is_first_rank():
            print(_headed(f"{forecast}\n\n{trial}" if trial else str(forecast), number, len(runs)), flush=True)


def _runs(values: dict[str, Any]) -> list[TrainOptions]:
    stages = read_stages(values)
    return [resolve_options(unstarted(one)) for one in stages] if stages else [resolve_options(values)]


def _headed(report: str, number: int, runs: int) -> str:
    return f"stage {number} of {runs}\n" * (runs > 1) + report + "\n" * (number < runs)


def check(parser: Parser, arguments: Sequence[str]) -> None:
    """Report on data: its bad rows, what it holds, and how the model sees it."""
    parser.usage = "%(prog)s --data X [--llm X] [options]"
    parser.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    parser.add_argument("--quick", action="store_true", help="Decode no media, and load no tokenizer or encoder.")
    parser.add_argument("--all", action="store_true", help="List every row that has a problem, and not 15 of a kind.")
    parser.add_options(TrainOptions)
    values = parser.values(arguments)
    is_quick, limit = values.pop("quick", False), sys.maxsize if values.pop("all", False) else 15
    runs = _runs(values)
    if not all(options.data for options in runs):
        parser.error("missing --data")

    from anytune.agent.check import Check

    bad = 0
    for number, options in enumerate(runs, 1):
        result = Check(options, is_quick)
        _print(_headed(result.report(limit), number, len(runs)))
        bad += 0 if options.skip_bad_rows else len(result.problems)
    if bad:
        raise AnytuneError(f"the data has {plural(bad, 'bad row')}")


def convert(parser: Parser, arguments: Sequence[str]) -> None:
    """Print data as canonical JSON Lines. No media file is opened."""
    parser.usage = "%(prog)s DATA [options]"
    parser.add_argument("data", metavar="DATA", nargs="+", help=TrainOptions.model_fields["data"].description)
    parser.add_options(TrainOptions, only=_READING)
    options = TrainOptions(**merge(parser.values(arguments)))

    from anytune.data.problems import Problem, grouped, refuse
    from anytune.data.rows import to_row
    from anytune.data.sets import check_columns, entries_of, open_sets, unused_columns

    sets, problems = open_sets(options, "data"), []
    for entry in entries_of(sets):
        if isinstance(entry, Problem):
            problems.append(entry)
        else:
            _print(json.dumps(to_row(entry, options.own_senses), ensure_ascii=False))
    check_columns(sets)
    for line in unused_columns(sets):
        print(line, file=sys.stderr)
    if not options.skip_bad_rows:
        refuse(problems, "They are left out of the output, which --skip_bad_rows true accepts.")
    elif problems:
        print(f"skipped {plural(len(problems), 'bad row')}\n{grouped(problems, len(problems))}", file=sys.stderr)


def _print(text: str) -> None:
    """A path can hold bytes that are no text, and the terminal may not know every character."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print(text)


_COMMANDS: dict[str, Callable[[Parser, Sequence[str]], None]] = {
    command.__name__: command for command in (train, predict, plan, check, convert, census, export)
}


def _pick(values: dict[str, Any], names: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _overview() -> str:
    lines = [f"  {name:<9}{command.__doc__}" for name, command in _COMMANDS.items()]
    head = "usage: anytune COMMAND [options]\n\nGive a language model new senses, and fine-tune it.\n\ncommands:"
    return "\n".join([head, *lines, "\n`anytune COMMAND --help` lists a command's options."])


def _run(arguments: list[str]) -> None:
    # The deepspeed launcher puts this flag before the command.
    if len(arguments) > 1 and arguments[0].startswith("--local_rank="):
        arguments = [*arguments[1:], arguments[0]]
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help", "--version"):
        print(f"anytune {__version__}" if name == "--version" else _overview())
    elif command := _COMMANDS.get(name):
        command(Parser(f"anytune {name}", command.__doc__ or ""), arguments[1:])
    else:
        raise AnytuneError(f"unknown command {name}{suggestion(name, _COMMANDS) or '; see anytune --help'}")


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        _run(list(sys.argv[1:] if arguments is None else arguments))
    except AnytuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as when `head` has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0

"""The check, convert, plan, census and export commands, which prepare a run or inspect its result."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anytune.agent.arguments import read_stages, resolve_options, unstarted
from anytune.agent.checkpoints.reading import find_checkpoint, stored_recipe
from anytune.cli.parser import CHECKPOINT_HELP, CONFIG_HELP, READING, RELOCATIONS, Parser, pick
from anytune.console import is_first_rank, log, print_any
from anytune.errors import AnytuneError, listing, plural
from anytune.options import Recipe, TrainOptions
from anytune.options.commands import Planning
from anytune.options.runtimes import obstacles

_FORMATS = ("transformers", "gguf", "adapter", "merged", "standalone")


def check(parser: Parser, arguments: Sequence[str]) -> None:
    """Check data: its bad rows, its statistics, and how the model sees it."""
    parser.usage = "%(prog)s --data DATA [--llm MODEL] [options]"
    parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)
    parser.add_argument("--quick", action="store_true", help="Decode no media, and load no tokenizer or encoder.")
    parser.add_argument("--all", action="store_true", help="List every bad row, instead of 15 of each kind.")
    parser.add_options(TrainOptions)
    values = parser.values(arguments)
    is_quick = values.pop("quick", False)
    limit = sys.maxsize if values.pop("all", False) else 15
    runs = _runs_of(values)
    if not all(options.data for options in runs):
        parser.error("missing --data")

    from anytune.agent.tools.check import Check

    bad = 0
    for number, options in enumerate(runs, 1):
        if options.objective == "grpo" and not is_quick:
            from anytune.agent.objectives.rewards import Rewards  # imports torch

            Rewards(options)
        result = Check(_noticing_pairs(options, "objective" in options.named), is_quick)
        print_any(_headed(result.report(limit), number, len(runs)))
        if not options.skip_bad_rows:
            bad += len(result.problems)
    if bad:
        raise AnytuneError(f"the data has {plural(bad, 'bad row')}")


def convert(parser: Parser, arguments: Sequence[str]) -> None:
    """Print data as canonical JSON Lines. No media file is opened."""
    parser.usage = "%(prog)s DATA [options]"
    parser.add_argument("data", metavar="DATA", nargs="+", help=TrainOptions.model_fields["data"].description)
    parser.add_options(TrainOptions, only=(*READING, "skip_bad_rows", "stage", "encoders", "objective"))
    options = TrainOptions(**parser.values(arguments))

    from anytune.data.formats.canonical import to_row
    from anytune.data.problems import Problem, grouped, refuse
    from anytune.data.sources import check_columns, entries_of, open_sources, unused_columns
    from anytune.data.splits.folders import for_training

    sources = open_sources(_noticing_pairs(for_training(options), "objective" in options.model_fields_set), "data")
    problems = []
    for entry in entries_of(sources):
        if isinstance(entry, Problem):
            problems.append(entry)
        else:
            print_any(json.dumps(to_row(entry, options.custom_modalities), ensure_ascii=False, default=str))
    check_columns(sources)
    for line in unused_columns(sources):
        print(line, file=sys.stderr)
    if not options.skip_bad_rows:
        refuse(problems, "They are left out of the output, which --skip_bad_rows true accepts.")
    elif problems:
        print(f"skipped {plural(len(problems), 'bad row')}\n{grouped(problems, len(problems))}", file=sys.stderr)


def plan(parser: Parser, arguments: Sequence[str]) -> None:
    """Predict a run's memory under each preset and the size of its checkpoints, without loading weights."""
    parser.usage = "%(prog)s --llm X [--data X] [options]"
    parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)
    parser.add_argument("--json", action="store_true", help="Print JSON, a line for each stage, and not a table.")
    parser.add_options(Planning)
    parser.add_options(TrainOptions)
    values = parser.values(arguments)
    as_json = values.pop("json", False)
    asked = Planning(**{name: values.pop(name) for name in Planning.model_fields if name in values})
    runs = _runs_of(values)
    if not all(options.llm or options.is_custom_model for options in runs):
        parser.error("missing --llm")
    if asked.time and not all(options.data for options in runs):
        parser.error("--time needs --data")

    from anytune.agent.tools.plan import Forecast, estimate

    forecasts = [Forecast(options, asked.ranks, asked.gpu_gb) for options in runs]  # before any trial takes memory
    for number, (options, forecast) in enumerate(zip(runs, forecasts, strict=True), 1):
        trial = estimate(options, asked.time) if asked.time else None
        if is_first_rank() and as_json:
            result = forecast.to_dict()
            if trial:
                result["time"] = vars(trial) | {"seconds": trial.seconds}
            print(json.dumps(result))
        elif is_first_rank():
            print(_headed(f"{forecast}\n\n{trial}" if trial else str(forecast), number, len(runs)), flush=True)


def census(parser: Parser, arguments: Sequence[str]) -> None:
    """Count the parameters of a checkpoint's model, or of the model that flags describe."""
    parser.usage = "%(prog)s (CKPT | --llm MODEL [options]) [--json]"
    parser.add_argument("checkpoint", metavar="CKPT", nargs="?", help=CHECKPOINT_HELP)
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    parser.add_argument("--config", metavar="FILE", help=CONFIG_HELP)
    parser.add_options(TrainOptions, only={*Recipe.model_fields, *RELOCATIONS, "init_from", "cache_dir"})
    values = parser.values(arguments)
    checkpoint, as_json = values.pop("checkpoint", None), values.pop("json", False)
    extra = [name for name in values if name not in RELOCATIONS]
    if not checkpoint:
        options = resolve_options(values)
        if not options.llm and not options.is_custom_model:
            parser.error("give a checkpoint or --llm")
    elif extra:
        parser.error(f"a checkpoint stores its model options, so --{extra[0]} cannot be given with one")

    from anytune.agent.agent import DeepSpeedAgent
    from anytune.agent.census import count_parameters
    from anytune.agent.factory import build_model

    if checkpoint:
        result = count_parameters(DeepSpeedAgent.from_checkpoint(checkpoint, **values)._model)
    else:
        result = count_parameters(build_model(values))
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)


def export(parser: Parser, arguments: Sequence[str]) -> None:
    """Write a checkpoint for transformers or llama.cpp, or as an adapter, a component or a standalone folder."""
    parser.usage = "%(prog)s CKPT --output FOLDER (--format FORMAT | --component NAME) [options]"
    parser.add_argument("checkpoint", metavar="CKPT", help=CHECKPOINT_HELP)
    parser.add_argument("--output", metavar="FOLDER", required=True, help="A new or empty folder.")
    parser.add_argument("--format", choices=_FORMATS, help="What to write.")
    parser.add_argument("--llama_cpp", metavar="FOLDER", help="For gguf: llama.cpp's source, which has its converter.")
    parser.add_argument("--component", metavar="NAME", help="Write the weights of one component of the census.")
    parser.add_options(TrainOptions, only=RELOCATIONS)
    values = parser.values(arguments)
    if ("format" in values) == ("component" in values):
        parser.error("give either --format or --component")
    if "://" in values["output"]:
        parser.error("--output should be a local folder")
    checkpoint = find_checkpoint(values["checkpoint"])
    output = Path(values["output"]).expanduser().absolute()

    llama_cpp = None
    if values.get("format") == "gguf":
        _check_trained_for_llama_cpp(stored_recipe(checkpoint))
        llama_cpp = Path(values.get("llama_cpp", "llama.cpp")).expanduser()
        if not (llama_cpp / "convert_hf_to_gguf.py").is_file():
            raise AnytuneError(f"{llama_cpp} has no convert_hf_to_gguf.py; give a clone of llama.cpp as --llama_cpp")
    elif "llama_cpp" in values:
        parser.error("--llama_cpp is for --format gguf")

    from anytune.agent.tools import export

    form, overrides = values.get("format", ""), pick(values, RELOCATIONS)
    export.export(checkpoint, output, form, values.get("component"), overrides, llama_cpp)
    print(output)


def _check_trained_for_llama_cpp(recipe: dict[str, Any]) -> None:
    if not recipe.get("encoders") or recipe.get("train_for") == "llama.cpp":
        return
    found = obstacles(recipe, "llama.cpp")
    if "image" in recipe["encoders"]:
        found.append("the lack of --train_for llama.cpp, which resizes, normalizes and marks images as llama.cpp does")
    remedy = "Train an image model with --train_for llama.cpp, or use --format transformers, which takes any model."
    raise AnytuneError(f"{listing('llama.cpp cannot run this model; these stand in the way:', found)}\n{remedy}")


def _noticing_pairs(options: TrainOptions, names_objective: bool) -> TrainOptions:
    from anytune.data.sources import with_fitting_objective

    if names_objective:
        return options
    options = with_fitting_objective(options, "supervised", "dpo")
    if options.objective == "dpo":
        log.info("the rows are read as preference pairs, and training on them needs --objective dpo")
    return options


def _runs_of(values: dict[str, Any]) -> list[TrainOptions]:
    stages = [unstarted(stage) for stage in read_stages(values) or ()]
    return [resolve_options(run, is_command=True) for run in stages or [values]]


def _headed(report: str, number: int, runs: int) -> str:
    if runs > 1:
        report = f"stage {number} of {runs}\n{report}"
    if number < runs:
        report += "\n"
    return report

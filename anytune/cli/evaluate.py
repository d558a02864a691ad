"""The eval command."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anytune.agent.checkpoints.manifest import tensor_file
from anytune.agent.checkpoints.reading import (
    Checkpoint,
    find_checkpoint,
    stored_objective,
    stored_reading,
    stored_recipe,
)
from anytune.cli.parser import CHECKPOINT_HELP, READING, RELOCATIONS, Parser, pick, read_allowed_answers
from anytune.cli.process import tune_process
from anytune.cli.train import with_other_ranks
from anytune.console import is_first_rank, log, logging_each_line_once, print_any
from anytune.errors import AnytuneError, plural
from anytune.io.paths import LocalPath, os_errors_as
from anytune.options import TrainOptions
from anytune.options.commands import Evaluating, Placing
from anytune.options.config_file import merge

if TYPE_CHECKING:
    from anytune.agent.evaluation.comparison import Candidate

_RUNNING_FLAGS = ("precision", "kernels", "trust_remote_code", "max_length", "cache_dir", "cache_gb", "cache_features")
_ROW_FLAGS = ("data", *READING, "allow_urls", "workers", "micro_batch_tokens", "skip_bad_rows", "local_rank")
DATA_FLAGS = {*_RUNNING_FLAGS, *RELOCATIONS, *_ROW_FLAGS} - {"skip_bad_rows", "local_rank"}
_NEEDING_ANSWERS = {"rewards": "exact_match"}  # a row for objective grpo then must have one
_HUB_NAME = re.compile(r"(\w[\w.-]*)/[\w.-]+")


def evaluate(parser: Parser, arguments: Sequence[str]) -> None:
    """Score checkpoints and published models on held-out data: loss, replies, and whether they use their media."""
    parser.usage = "%(prog)s MODEL [MODEL ...] --data DATA [options]"
    published = "Or a published model's hub name or folder: an LM, a speech recognizer, a classifier or an encoder."
    parser.add_argument("models", metavar="MODEL", nargs="+", help=f"{CHECKPOINT_HELP} {published}")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    reference = "For preference pairs, the model that rewards are measured from. (default: each run's own start)"
    parser.add_argument("--reference", metavar="MODEL", help=reference)
    parser.add_options(Evaluating)
    parser.add_options(Placing)
    parser.add_options(TrainOptions, only={*DATA_FLAGS, *_ROW_FLAGS, "objective", "teacher"})
    values = read_allowed_answers(parser.values(arguments))
    settings = Evaluating(**pick(values, Evaluating.model_fields))
    if "data" not in values:
        parser.error("missing --data")
    results, predictions = {}, {}
    with with_other_ranks(), logging_each_line_once():  # every model opens the data
        checkpoints = {name: _find_checkpoint(name) for name in values["models"]}
        if settings.output and is_first_rank():
            _check_output(settings.output)

        tune_process()
        from anytune.agent.distributed.launch import init_distributed
        from anytune.agent.evaluation.comparison import evaluate_all
        from anytune.agent.evaluation.tables import in_one_line

        first = next(filter(None, checkpoints.values()), None)
        objective = _objective_options(list(filter(None, checkpoints.values())), values)
        candidates = [
            candidate(name, one, values, one or first, _with_own_loss(objective, one))
            for name, one in checkpoints.items()
        ]
        base = None
        if "reference" in values:
            flags = {name: value for name, value in values.items() if name in _ROW_FLAGS or name in _RUNNING_FLAGS}
            base = candidate(values["reference"], _find_checkpoint(values["reference"]), flags, first, objective)
        moved = sorted(values.keys() & set(RELOCATIONS) - set(_RUNNING_FLAGS))
        if moved and not first:
            parser.error(f"--{moved[0]} says where a checkpoint's base model is, and no model is a checkpoint")
        try:
            for name, evaluation in evaluate_all(candidates, settings, init_distributed(), base):
                results[name] = evaluation.metrics()
                if len(candidates) > 1:  # the table may be an hour away
                    log.info(f"{name}: {in_one_line(results[name])}")
                if settings.output and is_first_rank():
                    predictions[name] = list(evaluation.predictions())
                del evaluation  # or its model would stay in memory beside the next
        finally:  # a model that fails does not cost the results of those before it
            if results and is_first_rank():
                _print_results(results, as_json=bool(values.get("json")))
                if settings.output:
                    _write_predictions(predictions, settings.output)


def candidate(
    name: str,
    checkpoint: Checkpoint | None,
    flags: dict[str, Any],
    reads_like: Checkpoint | None,
    objective: dict[str, Any],
) -> "Candidate":
    """The data is read as it was in the run of `reads_like`, unless the flags say otherwise."""
    from anytune.agent.evaluation.comparison import Candidate

    recipe, overrides = {}, merge({"cache_features": True}, pick(flags, _RUNNING_FLAGS))
    if checkpoint:
        fixed = checkpoint.manifest.run.fixed if checkpoint.manifest.run else {}
        recipe = stored_recipe(checkpoint)
        overrides = merge(pick(fixed, ("max_length", "seed")), overrides, pick(flags, RELOCATIONS))
    reading = stored_reading(reads_like, flags) if reads_like else {}
    options = TrainOptions(**merge(recipe, reading, objective, overrides, pick(flags, _ROW_FLAGS)))
    overrides |= pick(flags, Placing.model_fields)
    return Candidate(name, checkpoint, options, overrides, options.columns.keys() - flags.get("columns", {}).keys())


def _objective_options(checkpoints: list[Checkpoint], flags: dict[str, Any]) -> dict[str, Any]:
    """All models are scored on the same reading of the rows: that of the flags, or else the first that fits them."""
    from anytune.data.sources import with_fitting_objective
    from anytune.data.splits.folders import for_evaluation

    trained = [stored_objective(one).get("objective") for one in checkpoints]
    first = checkpoints[0] if checkpoints else None
    objective = flags.get("objective")
    if not objective:
        choices = ["dpo", "supervised"] if "dpo" in trained else ["supervised", "dpo"]
        if trained[:1] == ["distill"]:
            choices.insert(0, "distill")
        if "grpo" in trained:  # its rows may have their answer in a column
            choices.append("grpo")
        options = for_evaluation(candidate("", first, flags, first, _NEEDING_ANSWERS).options)
        objective = with_fitting_objective(options, *choices).objective

    values: dict[str, Any] = {"objective": objective}
    if objective == "grpo":
        return values | _NEEDING_ANSWERS
    if objective == "distill":
        log.info("the teacher answers the rows that have no answer; --objective supervised asks for transcripts")
        if "distill" in trained:
            distilled = checkpoints[trained.index("distill")]
            values |= stored_objective(distilled) | pick(stored_reading(distilled, flags), ["pair_prompts"])
        return values | pick(flags, ("teacher", "max_new_tokens"))
    return values


def _with_own_loss(objective: dict[str, Any], checkpoint: Checkpoint | None) -> dict[str, Any]:
    """A DPO run's rewards have its own β and loss, so that they are those of its log."""
    own = stored_objective(checkpoint) if checkpoint else {}
    return own if own.get("objective") == objective["objective"] == "dpo" else objective


def _find_checkpoint(name: str) -> Checkpoint | None:
    """Returns None for a published model."""
    try:
        return find_checkpoint(name)
    except AnytuneError:
        folder, hub_name = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
        is_model_folder = (folder / "config.json").is_file() and not (folder / tensor_file("delta")).exists()
        if is_model_folder or (hub_name and not Path(hub_name[1]).is_dir()):
            return None
        raise


def _print_results(results: dict[str, dict[str, Any]], as_json: bool) -> None:
    from anytune.agent.evaluation.tables import shown, side_by_side

    if len(results) == 1:
        [result] = results.values()
        print_any(json.dumps(result, indent=2) if as_json else shown(result))
    else:
        print_any(json.dumps({"models": results}, indent=2) if as_json else side_by_side(results))
    warned = defaultdict(list)
    for name, result in results.items():
        for warning in result["warnings"]:
            warned[warning].append(name)
        if result["skipped"]:
            skipped = plural(len(result["skipped"]), "bad row")
            warned[f"the metrics leave out {skipped}, which --json lists"].append(name)
    for warning, names in warned.items():
        log.warning(f"{'; '.join(names)}: {warning}" if len(results) > 1 else warning)


def _write_predictions(predictions: dict[str, list[dict[str, Any]]], path: Path) -> None:
    lines = []
    for name, rows in predictions.items():
        label = {"model": name} if len(predictions) > 1 else {}
        lines += [json.dumps(label | row, ensure_ascii=False) + "\n" for row in rows]
    with os_errors_as(f"cannot write {path}"):
        LocalPath(path).write("".join(lines).encode(errors="backslashreplace"))


def _check_output(path: Path) -> None:
    """Fails before the evaluation if `path` cannot be written, or holds anything but earlier predictions."""
    with os_errors_as(f"cannot write {path}"):
        if not path.exists():
            LocalPath(path).write(b"")
            path.unlink()
            return
        if path.is_file():
            with suppress(ValueError, AttributeError), path.open("rb") as file:
                line = file.readline()
                if not line or json.loads(line).keys() >= {"origin", "data_set", "loss"}:
                    return
    raise AnytuneError(f"{path} exists, and holds no predictions; choose another --output")

"""The report command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anytune.agent.checkpoints.manifest import LAST
from anytune.agent.checkpoints.reading import find_checkpoint, stored_objective
from anytune.cli.evaluate import DATA_FLAGS, candidate
from anytune.cli.parser import READING, Parser, pick
from anytune.console import log
from anytune.errors import AnytuneError, plural
from anytune.io.paths import StoragePath, os_errors_as
from anytune.options import TrainOptions
from anytune.options.types import Rows


def report(parser: Parser, arguments: Sequence[str]) -> None:
    """Write the report of a run, finished or not, as one HTML file."""
    parser.usage = "%(prog)s RUN [--output FILE] [--report_samples ROWS] [--data DATA] [options]"
    parser.add_argument("run", metavar="RUN", help="The run's save_path, or its log_path if it was given one.")
    parser.add_argument("--output", metavar="FILE", help="An .html file. (default: report.html beside the logs)")
    parser.add_argument("--checkpoint", metavar="CKPT", help="The checkpoint for new samples. (default: the last)")
    parser.add_options(TrainOptions, only=(*DATA_FLAGS, "report_samples"))
    values = parser.values(arguments)
    count = TrainOptions(**pick(values, ["report_samples"])).report_samples
    if not values.get("output", ".html").lower().endswith((".html", ".htm")):
        parser.error("--output should end in .html")

    from anytune.agent.evaluation.report.page import REPORT, SUMMARY, Summary, read_metrics, render

    run = StoragePath.of(values["run"])
    logs = _find_logs(run, SUMMARY)
    summary = Summary.read(logs)
    if count == 0:
        summary.samples = None
    elif values.keys() - {"run", "output"}:
        from anytune.agent.evaluation.losses import loss_evaluator_for
        from anytune.agent.evaluation.objectives import SharedWork
        from anytune.agent.evaluation.report.samples import DEFAULT_COUNT, Allowance, ReportRows
        from anytune.agent.inference.predictor import restore

        source = "given"
        if "data" not in values:
            source, own_data = _own_data(summary.settings, Path(summary.folder or "."))
            values = own_data | values
        if logs == run:  # a log_path was given, and the checkpoints are elsewhere
            values.setdefault("checkpoint", summary.settings.get("save_path") or run)
        checkpoint = find_checkpoint(values.get("checkpoint", run))
        model = candidate(str(run), checkpoint, values, checkpoint, stored_objective(checkpoint))
        if model.options.is_custom_model:
            raise AnytuneError("the report of a custom model has no samples")
        data = model.open_data()
        problems = data.scan.problems
        if problems:
            log.warning(f"leaving out {plural(len(problems), 'bad row')}, such as {next(iter(problems.values()))}")
        data.exclude(problems)
        if source == "validation" and summary.settings.get("val_split"):
            data.hold_out(summary.settings["val_split"])
            data = data.held_out()
        is_distilled = model.options.objective == "distill"
        evaluator = loss_evaluator_for(restore(checkpoint, model.overrides, folds=not is_distilled), model.options)
        allowance = Allowance.of(count or DEFAULT_COUNT)
        if is_distilled:  # the rows that it chooses from get the teacher's answers
            data.entries = allowance.rows_measured(data.entries)
            SharedWork().evaluator_for(evaluator, model.options, data, checkpoint)
        rows = ReportRows(evaluator, data.entries, allowance, summary.settings.get("normalize", False))
        summary.samples = rows.to_samples(source, checkpoint.manifest.step, decodes=True)
        if source != "given" and "output" not in values:  # or the next report would lose them
            with os_errors_as(f"cannot write {logs / SUMMARY}"):
                summary.write(logs)
    output = logs / REPORT
    if "output" in values:
        output = StoragePath.of(values["output"])
    page = render(summary, read_metrics(logs))
    with os_errors_as(f"cannot write {output}"):
        output.write(page)
    print(output)


def _own_data(settings: dict[str, Any], folder: Path) -> tuple[str, dict[str, Any]]:
    """Returns which of the run's data the samples come from, and the options that read it."""
    source = "validation" if settings.get("val_data") or settings.get("val_split") else "training"
    data = settings.get("val_data") or settings.get("data")
    if not data or settings.get("streaming") or any(one["data"] == f"({Rows.__name__})" for one in data):
        raise AnytuneError("the run has no data files that samples could come from; give --data")
    data = [
        one | {"data": _from_folder(one["data"], folder), "media_root": _from_folder(one["media_root"], folder)}
        for one in data
    ]
    options = pick(settings, (*READING, "allow_urls"))
    return source, options | {"data": data, "media_root": _from_folder(options.get("media_root"), folder)}


def _from_folder(path: str | None, folder: Path) -> str | None:
    """Makes a path or pattern absolute if `folder` has a match for it, which a data set on the hub has not."""
    if path and not Path(path).is_absolute() and ((folder / path).exists() or any(folder.glob(path))):
        return str(folder / path)
    return path


def _find_logs(run: StoragePath, marker: str) -> StoragePath:
    with os_errors_as(f"cannot read {run}"):
        for logs in (run / "log", run):
            if (logs / marker).is_file():
                return logs
        stages = [name for name in run.names() if name.startswith("stage-")]
        if stages:
            raise AnytuneError(f"each stage has a separate report; give one, such as {run / stages[-1]}")
        if not run.exists():
            raise AnytuneError(f"no such run: {run}")
        if (run / LAST).exists():
            raise AnytuneError(f"{run} has no log/{marker}; if the run had a log_path, give that")
    raise AnytuneError(f"{run} has no log/{marker}; give the save_path of a run that has made a step")

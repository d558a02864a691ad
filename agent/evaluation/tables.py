"""Formats the results of `anytune eval`: one model's by modality and data set, or several models' side by side."""

from collections.abc import Mapping
from typing import Any

from anytune.agent.evaluation.scores import REPLY_METRICS
from anytune.console import table

Result = Mapping[str, Any]
_COLUMNS_PER_TABLE, _MAX_CHARACTERS = 5, 40
_FORMATS = dict.fromkeys((*REPLY_METRICS, "reward/accuracy", "chosen_is_likelier"), "{:.1%}")
_FORMATS |= {"rows": "{:,}", "accuracy": "{:.1f}%", "bleu": "{:.1f}", "chrf": "{:.1f}", "rouge_l": "{:.4f}"}


def shown(result: Result) -> str:
    """There is a column for each modality and each data set."""
    pages = []
    for key in ("by_modality", "by_data_set"):
        groups = list(result.get(key, {}).items())
        if len(groups) > 1:
            pages += [groups[start : start + _COLUMNS_PER_TABLE] for start in range(0, len(groups), _COLUMNS_PER_TABLE)]
    pages = pages or [[]]
    pages[0].insert(0, ("all", result))
    tables = []
    for columns in pages:
        cells = [["", *(title for title, _ in columns)]]
        cells += [[name, *(_number(name, metrics.get(name)) for _, metrics in columns)] for name in _names(result)]
        tables.append(table(cells))
    return "\n\n".join([*tables, *_confusion_tables(result, "the commonest confusions")])


def side_by_side(results: Mapping[str, Result]) -> str:
    cells = [["", *results]]
    for name in dict.fromkeys(name for result in results.values() for name in _names(result)):
        cells.append([name, *(_with_interval(name, result) for result in results.values())])
    parts = [f"{table(cells)}\n\nIn brackets are 95% confidence intervals."]
    first_model, first_result = next(iter(results.items()))
    return "\n\n".join([*parts, *_confusion_tables(first_result, f"the commonest confusions of {first_model}")])


def in_one_line(result: Result) -> str:
    names = [name for name in ("loss", "exact_match", "wer", "looping") if result.get(name) is not None]
    return ", ".join(f"{name} {_with_interval(name, result)}" for name in names)


def _names(result: Result) -> list[str]:
    return [name for name, value in result.items() if not isinstance(value, dict | list)]


def _number(name: str, value: float | None) -> str:
    return "-" if value is None else _FORMATS.get(name, "{:.4f}").format(value)


def _with_interval(name: str, result: Result) -> str:
    text = _number(name, result.get(name))
    if name not in result["intervals"]:
        return text
    low, high = (_number(name, bound).removesuffix("%") for bound in result["intervals"][name])
    return f"{text} [{low}, {high}]"


def _confusion_tables(result: Result, title: str) -> list[str]:
    if not result["confusions"]:
        return []
    cells = [[title, "rows"]]
    for one in result["confusions"]:
        reference, reply = (" ".join(one[key].split())[:_MAX_CHARACTERS] for key in ("reference", "prediction"))
        cells.append([f"{reference} -> {reply}", f"{one['rows']:,}"])
    return [table(cells)]

"""Reads a run's summary (run.json) and logged metrics, and renders them as HTML with SVG charts."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from statistics import fmean
from typing import Annotated, Any, Literal, NamedTuple, Self

from jinja2 import Environment, StrictUndefined
from pydantic import BaseModel, Field, ValidationError
from tqdm import tqdm

from anytune.agent.census import Census, format_bytes
from anytune.agent.logs.progress import VALIDATION
from anytune.errors import AnytuneError
from anytune.io.paths import StoragePath, os_errors_as
from anytune.options import COMPOSED, NATIVE, TrainOptions
from anytune.version import __version__

REPORT = "report.html"
Points = Sequence[tuple[float, float]]
_MAX_POINTS, _LOG_SCALE_RATIO = 400, 50
_MAIN_METRICS = ("loss", "accuracy")
SUMMARY = "run.json"
_UNITS = {
    **dict.fromkeys(("exact_match", "looping", "unfinished"), "fraction of replies"),
    **dict.fromkeys(("media_when_asked", "no_media_when_not_asked", "retrieved"), "fraction of replies"),
    **dict.fromkeys(("bleu", "chrf"), "score, 0 to 100"),
    "wer": "errors per word",
    "cer": "errors per character",
    "rouge_l": "F-measure, 0 to 1",
    "lr": "learning rate",
    "grad_norm": "L2 norm",
    "tokens_per_second": "tokens per second",
}


class Piece(BaseModel):
    """Text, or a media item. Without a `url`, the item is shown by its name."""

    text: str = ""
    modality: str | None = None
    url: Annotated[str, Field(pattern=r"^data:(image|audio|video)/")] | None = None


class Row(BaseModel):
    origin: str
    loss: float | None
    turns: list[tuple[str, list[Piece]]]
    answer: list[Piece]
    reply: list[Piece]
    is_exact: bool
    is_cut: bool


class Samples(BaseModel):
    source: str
    step: int
    measured: int
    rows: list[Row]
    confusions: list[dict[str, str | int]] = []


class Summary(BaseModel):
    """What the report shows besides the logged metrics."""

    format_version: Literal[1] = 1
    step: int
    ranks: int
    settings: dict[str, Any]
    census: Census
    seconds: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]]
    samples: Samples | None = None
    folder: str | None = None  # the working folder, which relative paths in the settings start from

    @classmethod
    def read(cls, logs: StoragePath) -> Self:
        with os_errors_as(f"cannot read {logs / SUMMARY}"):
            content = (logs / SUMMARY).read()
        try:
            return cls.model_validate(json.loads(content))
        except ValueError as error:
            message = f"{logs / SUMMARY} is damaged, or was written by a newer anytune"
            if isinstance(error, ValidationError):
                message += f": {error.errors()[0]['loc']}"
            raise AnytuneError(message) from error

    def write(self, logs: StoragePath) -> None:
        (logs / SUMMARY).write(json.dumps(self.model_dump()).encode())


def read_metrics(logs: StoragePath) -> dict[str, list[tuple[float, float]]]:
    """Returns the (step, value) pairs of each metric in metrics.jsonl."""
    series: dict[str, list[tuple[float, float]]] = {}
    file = logs / "metrics.jsonl"
    with os_errors_as(f"cannot read {file}"):
        if not file.is_file():
            return series
        lines = file.read().splitlines()
    for line in lines:
        with suppress(ValueError, TypeError, KeyError, AttributeError):  # a killed run can leave a partial last line
            metrics = json.loads(line, parse_constant=str)
            step = float(metrics.pop("step"))
            for name, value in metrics.items():
                if isinstance(value, int | float):
                    series.setdefault(name, []).append((step, value))
    return series


class Line(NamedTuple):
    label: str
    points: Points
    last: float


class Chart(NamedTuple):
    """Points and ticks are placed in percent of the chart's width and height."""

    title: str
    unit: str
    lines: list[Line]
    steps: list[tuple[float, str]]
    values: list[tuple[float, str]]


def render(summary: Summary, series: Mapping[str, Points]) -> bytes:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"size": format_bytes, "interval": tqdm.format_interval, "json": json.dumps}
    template = environment.from_string(files(__package__).joinpath(REPORT).read_text(encoding="utf-8"))
    defaults = TrainOptions().model_dump(mode="json")
    step = max([summary.step, *(int(points[-1][0]) for points in series.values())])
    is_built_in = summary.settings.get("llm") and summary.settings.get("model") in (None, COMPOSED, NATIVE)
    drawn = list(charts(series, not is_built_in, summary.settings.get("objective", "supervised")))
    page = template.render(run=summary, step=step, charts=drawn, defaults=defaults, version=__version__)
    return page.encode(errors="replace")


def charts(
    series: Mapping[str, Points], is_custom_model: bool = False, objective: str = "supervised"
) -> Iterator[Chart]:
    """Yields the main metrics first, then the validated ones, then any other that is not constant."""
    names = dict.fromkeys(name.removeprefix(VALIDATION) for name in series if not name.startswith("time/"))
    for name in sorted(names, key=lambda name: (not name.startswith(_MAIN_METRICS), VALIDATION + name not in series)):
        splits = {"training": series.get(name), "validation": series.get(VALIDATION + name)}
        curves = {label: points for label, points in splits.items() if points}
        if name.startswith(_MAIN_METRICS) or "validation" in curves or len({y for _, y in series[name]}) > 1:
            unit = _unit(name, names, is_custom_model)
            if name == "loss" and objective in ("dpo", "grpo"):
                unit = f"{objective.upper()} loss"
            yield _chart(name, unit, curves)


def _unit(name: str, names: Iterable[str], is_custom_model: bool) -> str:
    """A metric that a custom model or a hook defines has no known unit, so its axis bears its name."""
    if name == "loss" and any(other.startswith("loss/") for other in names):
        return "sum of the terms"
    if name in ("loss", "loss/lm") and not is_custom_model:
        return "nats per token"
    if name.startswith(("loss/align.", "loss/denoise.")):
        return "weighted squared error"
    if name == "accuracy" and not is_custom_model:
        return "% of tokens"
    return _UNITS.get(name.partition("/")[0], name)


def _chart(name: str, unit: str, curves: Mapping[str, Points]) -> Chart:
    smoothed = {}
    for label, points in curves.items():
        size = math.ceil(len(points) / _MAX_POINTS)
        windows = (points[start : start + size] for start in range(0, len(points), size))
        smoothed[label] = [(window[-1][0], fmean(y for _, y in window)) for window in windows]
    last_step = max(1, *(points[-1][0] for points in curves.values()))
    values = [y for points in smoothed.values() for _, y in points]
    low, high = min(values), max(values)
    ticks = _ticks(min(low, 0), high)
    scale: Callable[[float], float] = float
    if name.startswith(("loss", "grad_norm")) and low > 0 and high / low > _LOG_SCALE_RATIO:
        ticks = [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]
        scale, unit = math.log10, f"{unit}, log scale"

    def height(value: float) -> float:
        return 100 - 100 * (scale(value) - scale(ticks[0])) / (scale(ticks[-1]) - scale(ticks[0]))

    lines = [
        Line(label, [(100 * x / last_step, height(y)) for x, y in points], curves[label][-1][1])
        for label, points in smoothed.items()
    ]
    steps = [(100 * x / last_step, f"{x:,.0f}") for x in _ticks(0, last_step) if x <= last_step and x % 1 == 0]
    return Chart(name, unit, lines, steps, [(height(tick), f"{tick:,.6g}") for tick in ticks[:: 1 + len(ticks) // 8]])


def _ticks(low: float, high: float) -> list[float]:
    """Returns round values that cover the range."""
    if high <= low:
        high = low + 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= high - low)
    return [gap * number for number in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]

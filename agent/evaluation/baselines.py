"""Scores published models other than LMs: speech recognizers, classifiers, and encoders by linear probes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anytune.agent.evaluation import scores, uncertainty
from anytune.agent.evaluation.answers import Case, Outcome
from anytune.agent.normalizers import load_normalizer
from anytune.console import log, progress_bar
from anytune.data.dataset import Dataset
from anytune.data.media.files import measure
from anytune.data.media.modalities import try_decoding
from anytune.data.prefetch import prefetch_map, worker_count
from anytune.data.problems import REMEDY, Kind, Problem, refuse
from anytune.data.sample import Media, Sample, is_closed_set
from anytune.errors import AnytuneError, plural
from anytune.models.baselines.linear_probe import Labelled, predict_classes
from anytune.models.baselines.probe_features import ProbeFeatures
from anytune.models.baselines.specialists import Specialist
from anytune.options import TrainOptions
from anytune.options.commands import Decoding, Evaluating

_PROBE_VAL_SPLIT = 0.2


@dataclass
class Rows:
    """Rows of one media item and an answer, which is all that a baseline can take."""

    cases: list[Case]
    skipped: list[Problem]

    @classmethod
    def of(cls, data: Dataset, options: TrainOptions) -> "Rows":
        def check(entry: Sample | Problem) -> Case | Problem:
            if isinstance(entry, Problem):
                return entry
            case = Case.of(entry)
            if not case or len(case.prompt.media) != 1:
                cause = "a model that is no language model takes rows of one media item and a text answer"
                return Problem(entry.origin, Kind.UNFIT, cause)
            try:
                try_decoding(case.prompt.media[0].modality, case.prompt.media[0].source, options)
            except AnytuneError as error:
                return Problem.of(entry.origin, error, Kind.UNREADABLE)
            return case

        rows = cls([], [])
        with progress_bar(len(data.entries), "checking", "row", leave=False, delay=2) as bar:
            for result in prefetch_map(check, data.entries, worker_count(options.workers)):
                if isinstance(result, Problem):
                    rows.skipped.append(result)
                else:
                    rows.cases.append(result)
                bar.update()
        if not (options.skip_bad_rows and rows.cases):
            refuse(rows.skipped, REMEDY)
        if len({item.modality for item in rows.items}) > 1:
            raise AnytuneError("a model that is no language model takes one modality, and the rows have several")
        return rows

    @property
    def items(self) -> list[Media]:
        return [case.prompt.media[0] for case in self.cases]

    @property
    def answers(self) -> list[str]:
        # A baseline gives no media, so it is scored on the text beside any.
        return ["".join(part for part in case.answer.parts if isinstance(part, str)).strip() for case in self.cases]


class BaselineEvaluation:
    """Has the `metrics` and `predictions` of an `Evaluation`, for the replies that it is given."""

    def __init__(self, rows: Rows, replies: Sequence[str], options: Evaluating, warnings: list[str]) -> None:
        self._warnings = warnings
        self._rows, self._options, self._normalizer = rows, options, load_normalizer(options.normalize)
        self._outcomes = [Outcome(*pair, "stop", [], []) for pair in zip(rows.answers, replies, strict=True)]

    def metrics(self) -> dict[str, Any]:
        scored = [scores.as_scored(outcome, self._normalizer) for outcome in self._outcomes]
        metrics = scores.score(scored, self._options.bleu_tokenizer)
        del metrics["unfinished"]  # a pipeline does not tell
        notes = {"skipped": [str(problem) for problem in self._rows.skipped], "warnings": self._warnings}
        return {"rows": len(scored), **metrics, **uncertainty.summarize(scored), **notes}

    def predictions(self) -> Iterator[dict[str, Any]]:
        for case, outcome in zip(self._rows.cases, self._outcomes, strict=True):
            record = {"origin": case.prompt.origin, "id": case.prompt.id, "data_set": None, "loss": None}
            yield record | scores.record(case, outcome, self._normalizer)


def evaluate_specialist(
    source: str, kind: Any, rows: Rows, options: TrainOptions, settings: Evaluating, device: torch.device
) -> BaselineEvaluation:
    specialist = Specialist(source, kind, rows.items[0].modality, options, device)
    language = "english" if settings.normalize == "english" else None
    replies = []
    with progress_bar(len(rows.cases), source, "row", leave=False, delay=2) as bar:
        for reply in specialist.answers(rows.items, language, settings.num_beams):
            replies.append(reply)
            bar.update()
    if kind == "classifier":  # it has no say in how its labels are capitalized
        spellings = {answer.casefold(): answer for answer in rows.answers}
        replies = [spellings.get(reply.casefold(), reply) for reply in replies]
    return BaselineEvaluation(rows, replies, settings, _unused(settings, specialist.searches_beams))


def evaluate_probes(
    source: str, rows: Rows, training: TrainOptions, settings: Evaluating, device: torch.device
) -> dict[str, BaselineEvaluation]:
    """Fits a linear probe to the `training` data for each kind of feature that the encoder has."""
    train_data, val_data = Dataset(training, "data", optional_columns=training.columns), Dataset(training, "val_data")
    if not val_data:
        train_data.hold_out(_PROBE_VAL_SPLIT)
        val_data = train_data.held_out()
    train, val = Rows.of(train_data, training), Rows.of(val_data, training)
    if not is_closed_set(train.answers):
        raise AnytuneError(f"{source} is an encoder, and a linear probe on it needs answers that are a set of classes")
    classes = sorted(set(train.answers))
    counts = plural(len(train.cases), "row"), plural(len(val.cases), "row")
    log.info(f"fitting linear probes on {source} to {counts[0]}, with their L2 penalty chosen on {counts[1]}")

    warnings = _unused(settings, searches_beams=False)
    seen = {measure(file) for item in (*train.items, *val.items) for file in item.files}
    shared = sum(any(measure(file) in seen for file in item.files) for item in rows.items)
    if shared:
        warnings.append(f"the probe was fitted to the media of {plural(shared, 'row')} that it is scored on")

    encode = ProbeFeatures(source, rows.items[0].modality, training, device)
    train_features, val_features, features = (encode(one.items) for one in (train, val, rows))
    indices = {name: index for index, name in enumerate(classes)}
    train_classes = torch.tensor([indices[answer] for answer in train.answers], device=device)
    val_classes = torch.tensor([indices.get(answer, -1) for answer in val.answers], device=device)
    evaluations = {}
    for name, columns in encode.parts.items():
        fitted = Labelled(train_features[:, columns], train_classes)
        held_out = Labelled(val_features[:, columns], val_classes)
        replies = [classes[index] for index in predict_classes(fitted, held_out, features[:, columns]).tolist()]
        evaluations[f"{source} probe, {name}"] = BaselineEvaluation(rows, replies, settings, warnings)
    return evaluations


def _unused(settings: Evaluating, searches_beams: bool) -> list[str]:
    """Returns a warning about the settings that apply to a language model and not to this one."""
    names = {*Decoding.model_fields, "generate", "max_new_tokens"} - ({"num_beams"} if searches_beams else set())
    unused = sorted(settings.model_dump(include=names, exclude_defaults=True))
    return [f"it is scored without {', '.join(unused)}, which only a language model takes"] if unused else []

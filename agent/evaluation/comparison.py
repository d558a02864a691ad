"""Evaluates each model that `anytune eval` is given, be it a checkpoint or a published model, on the same data."""

import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from anytune.agent.checkpoints.reading import Checkpoint
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.evaluation.answers import Case
from anytune.agent.evaluation.evaluation import Evaluation
from anytune.agent.evaluation.losses import LossEvaluator, loss_evaluator_for
from anytune.agent.evaluation.objectives import SharedWork
from anytune.agent.factory import build_model
from anytune.agent.inference.predictor import Predictor, restore
from anytune.console import log
from anytune.data.dataset import Dataset
from anytune.data.problems import REMEDY, refuse
from anytune.data.splits.folders import for_evaluation, for_training
from anytune.errors import AnytuneError
from anytune.models.loading.pretrained import allowing_remote_code
from anytune.options import DataSet, TrainOptions
from anytune.options.commands import Evaluating
from anytune.options.train import Column


@dataclass
class Candidate:
    name: str
    checkpoint: Checkpoint | None  # None for a published model
    options: TrainOptions  # how to read the data
    overrides: Mapping[str, Any]  # how to build the model
    optional_columns: set[Column]  # those that a checkpoint has named, which other data may lack

    def open_data(self) -> Dataset:
        data = Dataset(for_evaluation(self.options), "data", optional_columns=self.optional_columns)
        for role in sorted(self.optional_columns.intersection(role for one in data.sets for role in one.reader.mapped)):
            log.info(f"columns.{role} is {self.options.columns[role]}, as in training")
        return data


def evaluate_all(
    candidates: list[Candidate], settings: Evaluating, ranks: Ranks, reference: Candidate | None = None
) -> Iterator[tuple[str, Any]]:
    """Yields each name with its evaluation. Those of baselines come only on rank 0, which runs them alone."""
    datasets = [candidate.open_data() for candidate in candidates]
    kinds = []
    for candidate, data in zip(candidates, datasets, strict=True):  # so that no mistake waits for an earlier model
        if not candidate.options.skip_bad_rows:
            refuse(list(data.scan.problems.values()), REMEDY)
        kinds.append(_kind_of(candidate, data, settings))
        flags = sorted(candidate.overrides.keys() & {"device_map", "quantize"})
        if kinds[-1] == "language model" and "quantize" in flags:
            flags.remove("quantize")
        if flags and not candidate.checkpoint:
            log.warning(f"{candidate.name} is a published model, which is loaded without {' or '.join(flags)}")
    if settings.train_data and "encoder" not in kinds:
        log.warning("train_data has no effect, as no model is an encoder")

    shared = SharedWork()
    if reference and reference.options.objective != "dpo":
        log.warning("reference has no effect, as the rows are not read as preference pairs")
    elif reference:
        shared.run_reference(_evaluator_of(reference, settings, ranks), reference.options, reference.open_data())
        gc.collect()

    for candidate, data, kind in zip(candidates, datasets, kinds, strict=True):
        try:
            if kind in ("checkpoint", "language model"):
                yield candidate.name, _evaluate_lm(candidate, data, settings, ranks, shared)
            else:
                yield from _evaluate_baseline(candidate, data, kind, settings, ranks).items()
        except AnytuneError as error:
            if len(candidates) == 1:
                raise
            raise AnytuneError(f"{candidate.name}: {error}") from error
        if candidate is not candidates[-1]:
            gc.collect()


def _kind_of(candidate: Candidate, data: Dataset, settings: Evaluating) -> str:
    if candidate.checkpoint:
        return "checkpoint"
    from anytune.models.baselines.specialists import kind_of  # slow to import, and checkpoints need none of it

    answers = {case.answer.text.strip() for case in map(Case.of, data.entries.samples) if case}
    with allowing_remote_code(candidate.options.trust_remote_code):
        kind = kind_of(candidate.name, answers)
    if kind != "language model" and candidate.options.objective == "distill":
        raise AnytuneError(f"{candidate.name} cannot answer as a teacher does; give --objective supervised")
    if kind == "encoder":
        _probe_options(candidate, settings)
    return kind


def _evaluate_lm(
    candidate: Candidate, data: Dataset, settings: Evaluating, ranks: Ranks, shared: SharedWork
) -> Evaluation:
    options, evaluator = candidate.options, _evaluator_of(candidate, settings, ranks)
    if options.objective == "distill" and not settings.max_new_tokens:  # the teacher's answers end there
        settings = settings.model_copy(update={"max_new_tokens": options.max_new_tokens})
    for_objective = partial(shared.evaluator_for, evaluator, options, data, candidate.checkpoint)
    return Evaluation(evaluator, data, settings, options.skip_bad_rows, for_objective)


def _evaluator_of(candidate: Candidate, settings: Evaluating, ranks: Ranks) -> LossEvaluator:
    if candidate.checkpoint:
        # A reference is the model with other values of its LoRA, and a teacher the model without it.
        folds = candidate.options.objective not in ("dpo", "distill")
        predictor = restore(candidate.checkpoint, candidate.overrides, ranks, folds)
    else:
        overrides = {name: value for name, value in candidate.overrides.items() if name != "device_map"}
        predictor = Predictor(build_model({**overrides, "llm": candidate.name, "lora_r": 0}), ranks)
    return loss_evaluator_for(predictor, candidate.options, settings.batch_size)


def _evaluate_baseline(
    candidate: Candidate, data: Dataset, kind: str, settings: Evaluating, ranks: Ranks
) -> dict[str, Any]:
    from anytune.agent.evaluation.baselines import Rows, evaluate_probes, evaluate_specialist

    def evaluate() -> dict[str, Any]:
        name, options, rows = candidate.name, candidate.options, Rows.of(data, candidate.options)
        with allowing_remote_code(options.trust_remote_code):
            if kind == "encoder":
                return evaluate_probes(name, rows, _probe_options(candidate, settings), settings, ranks.device)
            return {name: evaluate_specialist(name, kind, rows, options, settings, ranks.device)}

    if ranks.world_size == 1:  # in this thread, where Ctrl-C stops it
        return evaluate()
    return ranks.on_rank_zero_slowly(evaluate) or {}


def _probe_options(candidate: Candidate, settings: Evaluating) -> TrainOptions:
    """Returns the options that read the data to which a linear probe is fitted."""
    options = candidate.options
    if settings.train_data:
        return for_training(options.model_copy(update={"data": [DataSet(data=one) for one in settings.train_data]}))
    training = for_training(options)
    if any(one in options.data for one in training.data):
        raise AnytuneError(
            f"{candidate.name} is an encoder, which is scored by a linear probe; give --train_data to fit that to"
        )
    return training

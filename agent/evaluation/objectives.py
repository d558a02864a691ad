"""Evaluates a model under the objective that it was trained with: on preference pairs, or against its teacher."""

from dataclasses import replace
from typing import Any

from anytune.agent.checkpointer import reference_weights
from anytune.agent.checkpoints.reading import Checkpoint
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.objectives.choice import build_objective
from anytune.agent.objectives.dpo import PairComparison
from anytune.console import log
from anytune.data.dataset import Dataset
from anytune.options import TrainOptions


class SharedWork:
    """What one model of a comparison has computed for the rest: the teacher's answers, or the reference's figures."""

    def __init__(self) -> None:
        self.state: dict[str, Any] | None = None

    def run_reference(self, evaluator: LossEvaluator, options: TrainOptions, data: Dataset) -> None:
        """Makes this evaluator's model the reference of all others."""
        evaluator = _with_objective(evaluator, options)
        if evaluator.objective.reference:
            with evaluator.objective.reference.without_weights():
                evaluator.run_reference(data.entries)
            self.state = evaluator.objective.state_dict()

    def evaluator_for(
        self, evaluator: LossEvaluator, options: TrainOptions, data: Dataset, checkpoint: Checkpoint | None
    ) -> LossEvaluator | None:
        """Returns an evaluator of the objective, if it has metrics. With a teacher, `data` gets its answers."""
        if options.objective not in ("dpo", "distill"):
            return None
        evaluator = _with_objective(evaluator, options)
        objective = evaluator.objective
        objective.load_state_dict(self.state or {})
        if objective.teacher:
            evaluator.write_answers(data.entries)
            data.complete_with(objective.teacher.answered)
            self.state = objective.state_dict()
        if objective.reference:
            weights = reference_weights(checkpoint) if checkpoint and self.state is None else {}
            if not weights and self.state is None:
                log.info("rewards need a reference, which --reference names for a model that has kept none")
                return replace(evaluator, objective=PairComparison(options, evaluator.predictor.ranks, None))
            objective.reference.load(weights)
        return evaluator


def _with_objective(evaluator: LossEvaluator, options: TrainOptions) -> LossEvaluator:
    predictor = evaluator.predictor
    return replace(evaluator, objective=build_objective(predictor.model, options, predictor.ranks))

"""Work that an objective does ahead of the steps that need it: the reference of a whole LM, and a teacher's answers."""

import math
from functools import partial
from itertools import islice

import numpy as np

from anytune.agent.dataloader import augmented
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.hooks.base import Hook, Run
from anytune.agent.run_plan import RunPlan
from anytune.console import log
from anytune.data.index import Completed, Subset
from anytune.data.selection import rows_to_read

_ROWS_PER_RANK = 64


def run_reference_ahead(plan: RunPlan, evaluator: LossEvaluator) -> None:
    """Where the LM itself trains, DPO's reference is run on every row before step 1, and its weights are not kept."""
    reference, options, data = evaluator.objective.reference, plan.options, plan.data
    if not (options.objective == "dpo" and reference and reference.includes_lm and reference.weights is None):
        return
    if data.is_streamed:
        log.info("a stream's rows are not known ahead, so the host keeps the reference's copy of the LM")
        return
    positions = rows_to_read(data, plan.settings.batch_size, 0, plan.settings.total_steps)
    epochs = -(-plan.settings.total_steps // plan.steps_per_epoch)
    with reference.without_weights():
        for turn in range(min(options.augment, epochs)):
            views = Completed(data.entries.source, partial(augmented, turn=turn, options=options))
            evaluator.run_reference(Subset(views, positions))
        evaluator.run_reference(plan.val.entries)


class TeacherAnswers(Hook):
    """Has the teacher answer the rows of several steps at once, as a decoding step is slow however few its rows are."""

    priority = 5

    def __init__(self, plan: RunPlan, evaluator: LossEvaluator) -> None:
        self._plan, self._evaluator = plan, evaluator
        self._steps = max(1, _ROWS_PER_RANK * evaluator.predictor.ranks.dp_size // plan.settings.batch_size)

    def before_step(self, run: Run) -> None:
        data = self._plan.data
        if run.step % self._steps or data.is_streamed:
            return
        steps = min(self._steps, run.total_steps - run.step)
        indices = np.concatenate(list(islice(data.order(self._plan.settings.batch_size, run.step), steps)))
        self._evaluator.write_answers(data.entries[indices], bar_delay=math.inf)

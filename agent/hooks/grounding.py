"""Warns at the end of a run whose model ignores its media, which a falling loss does not show."""

from anytune.agent.evaluation.grounding import Grounding, grounding_warning, media_keys, swap_media
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.hooks.base import Hook, Run
from anytune.agent.run_plan import RunPlan
from anytune.console import log

# Each row takes two forward passes, so one for every 30 that trained costs about 3% of the run.
_TRAINED_PER_ROW, _MIN_ROWS, _MAX_ROWS = 30, 8, 32


class GroundingCheck(Hook):
    priority = 120  # after the report, so that its warning is the run's last line

    def __init__(self, plan: RunPlan, evaluator: LossEvaluator) -> None:
        self._plan, self._evaluator = plan, evaluator

    def before_run(self, run: Run) -> None:
        self._start_step = run.step

    def after_run(self, run: Run) -> None:
        plan, data = self._plan, self._plan.val or self._plan.data
        count = min((run.step - self._start_step) * plan.settings.batch_size // _TRAINED_PER_ROW, _MAX_ROWS)
        if count < _MIN_ROWS or run.interrupted:
            return
        for modality in self._evaluator.predictor.model.input_modalities:
            entries = data.sample_with(modality, count)
            if len(entries) < _MIN_ROWS or not all(sample.has_answer for sample in entries.samples):
                continue
            losses = self._evaluator(entries, f"checking {modality}").rows
            swaps = swap_media(self._evaluator, entries, losses, media_keys(entries, losses)[modality], modality)
            if len(swaps) < _MIN_ROWS:
                continue
            increase, _, threshold = Grounding.of(swaps)
            if increase <= threshold:
                remedy = "train it for longer, as --epochs auto does, or on more rows; `anytune eval` tests more rows"
                log.warning(f"{grounding_warning(swaps, modality)}; {remedy}")

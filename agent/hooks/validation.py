"""Hooks that validate, by the loss and by generated replies, track the best result and stop early."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from anytune.agent.dataloader import BadRows
from anytune.agent.distributed.random_state import fork_rng
from anytune.agent.evaluation.answers import Case, generate_answers, max_new_tokens_for, preview
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.evaluation.scores import (
    LOWER_IS_BETTER,
    REPLY_METRICS,
    RETRIEVED,
    TEXT_METRICS,
    WHEN_ASKED,
    WHEN_NOT_ASKED,
    as_scored,
    score,
)
from anytune.agent.hooks.base import ClosingHook, Hook, Run
from anytune.agent.inference.predictor import Predictor
from anytune.agent.logs.progress import VALIDATION, Progress
from anytune.agent.normalizers import load_normalizer
from anytune.agent.run_plan import RunPlan
from anytune.console import log
from anytune.data.sampler import shuffled
from anytune.errors import AnytuneError, plural, suggestion
from anytune.models.protocol import Reply, TunableModel
from anytune.options import Sampling

_ROWS_WITH_DECODERS = 64
_MIN_RELATIVE_GAIN, _MIN_GAIN = 0.01, 0.001


class Validation(Hook):
    priority = 10

    def __init__(self, plan: RunPlan, evaluator: LossEvaluator, bad_rows: BadRows, progress: Progress) -> None:
        self._plan, self._evaluator, self._bad_rows, self._progress = plan, evaluator, bad_rows, progress

    def after_step(self, run: Run) -> None:
        every = run.options.val_steps
        if run.step == run.total_steps or (run.step % every == 0 if every else run.ends_epoch):
            with self._progress.timing("validation"):
                sums = self._evaluator(self._plan.val.entries, "validating", self._bad_rows).sums
                metrics = sums.metrics(self._evaluator.predictor.ranks)
            run.metrics |= {VALIDATION + name: value for name, value in metrics.items()}


def rows_to_answer(plan: RunPlan, model: TunableModel, user_hooks: Sequence[Hook]) -> int:
    options = plan.options
    if not model.generates_replies:
        if options.val_replies:
            raise AnytuneError("val_replies is not for a custom model; score its replies in a hook")
        return 0
    if options.val_replies is not None:
        return options.val_replies
    from_hooks = {name.removeprefix(VALIDATION) for hook in user_hooks for name in hook.val_metrics}
    if (options.best_metric or "")[1:].removeprefix(VALIDATION) in set(REPLY_METRICS) - from_hooks:
        return len(plan.val.entries)
    return _ROWS_WITH_DECODERS if model.output_modalities else 0


class Replies(Hook):
    """Generates the last answer of `count` rows, greedily. Half of the rows ask for media, if the data allows."""

    priority = 11

    def __init__(self, count: int, plan: RunPlan, predictor: Predictor, bad_rows: BadRows, progress: Progress) -> None:
        self._predictor, self._bad_rows, self._progress = predictor, bad_rows, progress
        self._batch_size = plan.settings.micro_batch_size
        self._normalizer = predictor.ranks.run_together(lambda: load_normalizer(plan.options.normalize))
        model = predictor.model
        cases = list(filter(None, (Case.of(one) for one in plan.val.entries.samples if one.has_answer)))
        with_media, text_only = [case for case in cases if case.wanted], [case for case in cases if not case.wanted]
        with_media = _sample(with_media, max(count - len(text_only), (count + 1) // 2), model)
        self._cases = with_media + _sample(text_only, count - len(with_media), model)
        self._sampling = Sampling(max_new_tokens=max_new_tokens_for(model, self._cases))

        if self._cases:
            self.val_metrics = tuple(TEXT_METRICS)
        if model.output_modalities:
            self.val_metrics += tuple(sorted({WHEN_ASKED if case.wanted else WHEN_NOT_ASKED for case in self._cases}))
        if any(model.has_retrieved(case.answer, Reply((), "stop")) is not None for case in self._cases):
            self.val_metrics += (RETRIEVED,)

    def after_step(self, run: Run) -> None:
        if VALIDATION + "loss" not in run.metrics:
            return
        model, ranks = self._predictor.model, self._predictor.ranks
        cases = [case for case in self._cases if case.prompt.origin not in self._bad_rows.origins]
        with self._progress.timing("validation"):
            results = list(generate_answers(self._predictor, cases, self._sampling, self._batch_size))
            outcomes = [as_scored(outcome, self._normalizer) for outcome, _ in results]
            metrics = score(outcomes, with_media=bool(model.output_modalities))
            run.metrics |= {VALIDATION + name: metrics.get(name, math.nan) for name in self.val_metrics}
            replies = [(case, reply) for case, (_, reply) in zip(cases, results, strict=True) if reply]
            with fork_rng(ranks.device):
                ranks.on_rank_zero_slowly(lambda: self._log_previews(run, replies))

    def _log_previews(self, run: Run, replies: list[tuple[Case, Reply]]) -> None:
        """Decodes the first few media items of each modality for TensorBoard."""
        files = self._progress.files
        if files is None:
            return
        shown: Counter[str] = Counter()
        for case, reply in replies:
            for pending in reply.media:
                if shown[pending.modality] >= run.options.val_previews:
                    continue
                shown[pending.modality] += 1
                media = preview(pending, run.options.seed)
                if media:
                    tag = f"{VALIDATION}{pending.modality}-{shown[pending.modality]}"
                    files.show(tag, run.step, f"{case.prompt.messages[-1].text} → {reply.text}", media)
        if shown:
            self._predictor.model.offload()


def _sample(cases: list[Case], count: int, model: TunableModel) -> list[Case]:
    """Files are often sorted by kind, so their first rows are not a fair sample. Only the chosen rows are decoded."""
    chosen: list[Case] = []
    for index in shuffled(len(cases), 0, 0):
        if len(chosen) == count:
            break
        with suppress(AnytuneError):  # the first validation reports a bad row
            if cases[index].fits(model):
                chosen.append(cases[index])
    return chosen


class BestResult(ClosingHook):
    """Asks for a save at each improvement, and for a stop when patience runs out. Rank 0's metrics decide."""

    priority = 70

    def __init__(self, plan: RunPlan, evaluator: LossEvaluator, others: Sequence[Hook]) -> None:
        options, val = plan.options, plan.val
        goal = options.best_metric or "-loss"
        self.sign, self.metric = 1 if goal[0] == "+" else -1, goal[1:].removeprefix(VALIDATION)
        known = {name.removeprefix(VALIDATION) for hook in others for name in hook.val_metrics}
        self._comes_from_hook, self._has_warned = self.metric in known, False
        if val and self.metric == "loss":
            known.add("loss")
        elif val and self.metric not in known:
            known.update(evaluator([], "validating").sums.metrics(evaluator.predictor.ranks))
        if not known:
            raise AnytuneError(f"{'best_metric' if options.best_metric else 'early_stopping_patience'} needs val_data")
        if self.metric not in known:
            if self.metric in REPLY_METRICS:
                raise AnytuneError(f"best_metric: {self.metric} needs val_replies, and val_data with such answers")
            if val:
                known.update(TEXT_METRICS)
            hint = suggestion(self.metric, known) or f"; there are {', '.join(sorted(known))}"
            raise AnytuneError(f"best_metric: validation has no metric {self.metric}{hint}")
        # A saved best result counts only if it was measured on this same basis.
        self._basis: list[Any] = [self.sign, self.metric, val.identity]
        if self.metric in REPLY_METRICS:
            self._basis.append(options.val_replies)
        if options.normalize and self.metric in TEXT_METRICS:
            self._basis.append(options.normalize)
        if self.metric in {"loss", "accuracy", *REPLY_METRICS} and (self.sign < 0) != (self.metric in LOWER_IS_BETTER):
            log.warning(f"best_metric {goal} will take the worst result for the best; mind the sign")
        self.value: float | None = None
        self.step: int | None = None
        self.waited = 0
        """The validations since the last improvement."""
        # An open-ended run must not go on for gains that no one would notice.
        self._ignores_small_gains = options.epochs == "auto" and self.metric == "loss"

    def before_run(self, run: Run) -> None:
        self._stop_if_out_of_patience(run)

    def close_step(self, run: Run) -> None:
        if run.rank:
            return
        if VALIDATION + self.metric not in run.metrics:
            is_misnamed = self._comes_from_hook and self.metric in run.metrics
            if not self._has_warned and (is_misnamed or any(name.startswith(VALIDATION) for name in run.metrics)):
                self._has_warned = True
                log.warning(f"step {run.step} cannot be the best, as no hook set run.metrics['val/{self.metric}']")
            return
        value = float(run.metrics[VALIDATION + self.metric])
        if math.isfinite(value) and (self.value is None or self.sign * value > self.sign * self.value):
            self.waited = self.waited + 1 if self._is_small_gain(value) else 0
            self.value, self.step = value, run.step
            if run.options.epochs != "auto":  # which keeps only its latest best, as an interim checkpoint
                run.save()
        else:
            self.waited += 1
            self._stop_if_out_of_patience(run)

    def after_run(self, run: Run) -> None:
        if self.step is not None:
            log.info(f"the best validation {self.metric} is {self.value:.4f}, at step {self.step}")
        elif run.rank == 0 and not run.interrupted:
            cause = f"{self.metric} was never validated"
            if self.waited:
                cause = f"no validation gave a finite {self.metric}"
            log.warning(f"{cause}, so no checkpoint is the best")

    def _is_small_gain(self, value: float) -> bool:
        if not self._ignores_small_gains or self.value is None:
            return False
        return abs(value - self.value) < max(_MIN_RELATIVE_GAIN * abs(self.value), _MIN_GAIN)

    def _stop_if_out_of_patience(self, run: Run) -> None:
        patience = run.options.early_stopping_patience
        if patience and self.waited >= patience and run.options.epochs != "auto":  # which has a decay to make first
            log.info(f"stopping early: {self.metric} has not improved in {plural(self.waited, 'validation')}")
            run.stop()

    def state_dict(self) -> dict[str, Any]:
        return {"basis": self._basis, "value": self.value, "step": self.step, "waited": self.waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["basis"] == self._basis:
            self.value, self.step, self.waited = state["value"], state["step"], state["waited"]
        else:
            log.warning(
                "normalize, best_metric, val_data or val_replies has changed, "
                "so earlier results no longer count towards best"
            )

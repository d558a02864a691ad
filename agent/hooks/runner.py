"""Builds the hooks of one `fit`, the user's and those that the options ask for, and calls them at each event."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from anytune.agent.checkpointer import Checkpointer, TrainState, UnfinishedStep
from anytune.agent.dataloader import BadRows
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.random_state import fork_rng
from anytune.agent.evaluation.losses import LossEvaluator
from anytune.agent.hooks.ahead import TeacherAnswers, run_reference_ahead
from anytune.agent.hooks.auto_epochs import AutoEpochs
from anytune.agent.hooks.base import EVENTS, ClosingHook, Hook, Requests, Run
from anytune.agent.hooks.checkpointing import Checkpointing
from anytune.agent.hooks.grounding import GroundingCheck
from anytune.agent.hooks.hub import HubPush
from anytune.agent.hooks.logs import Logging, Report, WeightsAndBiases
from anytune.agent.hooks.recovery import Recovery
from anytune.agent.hooks.validation import BestResult, Replies, Validation, rows_to_answer
from anytune.agent.logs.progress import Progress, log_folder_of
from anytune.agent.run_plan import RunPlan
from anytune.console import log
from anytune.errors import AnytuneError, closest
from anytune.options import TrainOptions
from anytune.plugins import construct, load_class

_OPTIONS_BEHIND = {BestResult.__name__: "val_data or best_metric", WeightsAndBiases.__name__: "wandb_project"}
_MAX_SECONDS_UNAGREED = 60.0  # how late a save by the clock, or the error of a save in the background, may come


class HookRunner:
    """Calls the hooks, and tells `recovery` at each point how a resumed run would go on from there."""

    def __init__(
        self,
        hooks: Mapping[str, Hook],
        run: Run,
        requests: Requests,
        state: TrainState,
        progress: Progress,
        ranks: Ranks,
    ) -> None:
        self._hooks, self._run, self._requests = hooks, run, requests
        self._state, self._progress, self._device = state, progress, ranks.device
        self.recovery = Recovery(hooks, state, ranks)
        self._has_user_hooks = not all(type(hook).__module__.startswith("anytune.") for hook in hooks.values())

    def before_run(self) -> None:
        with fork_rng(self._device):  # a resumed run passes through here again, and must not differ for it
            for hook in self._hooks.values():
                hook.before_run(self._run)
        self._agree()

        unfinished, self._state.unfinished = self._state.unfinished, None
        if unfinished:
            self._progress.start()
            self._run.epoch = (self._run.step - 1) // self._run.steps_per_epoch + 1
            self._requests.save |= unfinished["wants_save"]
            self.after_step(unfinished["metrics"], unfinished["done"])

    def before_step(self) -> None:
        run = self._run
        run.epoch = run.step // run.steps_per_epoch + 1
        self._requests.are_absent = False
        if self._has_user_hooks or self._is_scheduled(run.step + 1):
            self._requests.deadline = 0.0
        events = ["before_step"]
        if run.step % run.steps_per_epoch == 0:
            events.insert(0, "before_epoch")
        calls = self._calls(events)
        # What these hooks set up for the step may not be in a checkpoint, so a resumed run calls them all again.
        self.recovery.mark({name: hook for _, name, hook in calls})
        for event, _, hook in calls:
            self._call(hook, event)

    def after_step(self, metrics: dict[str, float], already_done: Sequence[str] = ()) -> None:
        run, done = self._run, list(already_done)
        run.metrics = metrics
        events = ["after_step"]
        if run.ends_epoch:
            events.append("after_epoch")
        is_quiet = self._requests.are_absent
        for event, name, hook in self._calls(events):
            if f"{name}.{event}" in done or (is_quiet and isinstance(hook, Checkpointing)):
                continue
            if isinstance(hook, Checkpointing):  # what fails here would fail again in another save
                self.recovery.forget()
            else:
                unfinished = UnfinishedStep(done=list(done), metrics=_numbers(run.metrics), wants_save=False)
                self.recovery.mark({name: hook}, unfinished)
            self._call(hook, event)
            done.append(f"{name}.{event}")
        self.recovery.forget()
        if not is_quiet:
            self._agree()

    def after_run(self) -> None:
        for hook in self._hooks.values():
            if isinstance(hook, ClosingHook):
                hook.close_training(self._run)
        with fork_rng(self._device):
            for hook in self._hooks.values():
                hook.after_run(self._run)

    def _is_scheduled(self, step: int) -> bool:
        """Returns whether a built-in hook acts at the end of `step`."""
        run, options = self._run, self._run.options
        intervals = [options.logging_step, options.val_steps, options.save_steps, options.empty_cache_steps]
        return any(every and step % every == 0 for every in [*intervals, run.steps_per_epoch, run.total_steps])

    def _agree(self) -> None:
        self._requests.agree()
        seconds_between_saves = 60 * self._run.options.save_minutes or math.inf
        self._requests.deadline = time.monotonic() + min(_MAX_SECONDS_UNAGREED, seconds_between_saves / 10)

    def _calls(self, events: Sequence[str]) -> list[tuple[str, str, Hook]]:
        named = self._hooks.items()
        return [(event, name, hook) for event in events for name, hook in named if _overrides(hook, event)]

    def _call(self, hook: Hook, event: str) -> None:
        getattr(hook, event)(self._run)
        # A closing hook runs at every step, and seldom fails on one rank alone.
        if not (isinstance(hook, ClosingHook) or self._requests.are_absent):
            self.recovery.check_other_ranks()


def _overrides(hook: Hook, method: str) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(Hook, method)


def _numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    """A hook may have added a value that is no number, which logging refuses and a checkpoint cannot hold."""
    numbers = {}
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, RuntimeError):
            numbers[name] = float(value)
    return numbers


class CacheRelease(Hook):
    priority = 5  # before validation, whose batches have other sizes

    def after_step(self, run: Run) -> None:
        if run.options.empty_cache_steps and run.step % run.options.empty_cache_steps == 0:
            torch.cuda.empty_cache()


def configured_hooks(options: TrainOptions) -> list[Hook]:
    """Returns the user's hooks that the `hooks` option lists."""
    hooks = []
    for entry in options.hooks:
        keywords = {name: value for name, value in entry.items() if name != "class"}
        hooks.append(_checked(construct(load_class(entry["class"], "hooks"), "hooks", keywords=keywords)))
    return hooks


def _checked(hook: object) -> Hook:
    name = hook.__name__ if isinstance(hook, type) else type(hook).__name__
    if not isinstance(hook, Hook):
        raise AnytuneError(f"a hook should be an instance of a subclass of anytune.Hook, and {name} is not")

    for method in dir(hook):
        is_other_method = method not in EVENTS and callable(getattr(type(hook), method, None))
        intended = closest(method, EVENTS, 0.9) if is_other_method else None
        if intended:
            raise AnytuneError(f"the hook {name} has {method}, which is never called; did you mean {intended}?")
    overridden = {method for method in (*EVENTS, "state_dict", "load_state_dict") if _overrides(hook, method)}
    if overridden.isdisjoint(EVENTS):
        raise AnytuneError(f"the hook {name} would never run; give it one of {', '.join(EVENTS)}")
    if ("state_dict" in overridden) != ("load_state_dict" in overridden):
        raise AnytuneError(f"the hook {name} needs both state_dict and load_state_dict, or neither")
    if not isinstance(hook.priority, int | float) or isinstance(hook.val_metrics, str):
        raise AnytuneError(f"the hook {name} needs a number for priority, and a tuple of names for val_metrics")
    return hook


def assemble_hooks(
    user_hooks: Sequence[Hook],
    plan: RunPlan,
    evaluator: LossEvaluator,
    bad_rows: BadRows,
    progress: Progress,
    checkpointer: Checkpointer,
    requests: Requests,
) -> dict[str, Hook]:
    """Returns all hooks in running order, by the names that their state is saved under, with that state loaded."""
    options, ranks = plan.options, evaluator.predictor.ranks
    user_hooks = [_checked(hook) for hook in user_hooks]
    hooks: list[Hook] = [Logging(progress)]
    if options.empty_cache_steps:
        hooks.append(CacheRelease())
    run_reference_ahead(plan, evaluator)
    teacher = evaluator.objective.teacher
    if teacher:
        hooks.append(TeacherAnswers(plan, evaluator))
        evaluator.write_answers(plan.val.entries)
        for data in (plan.data, plan.val):
            data.complete_with(teacher.answered)
    best = None
    if options.validates:
        hooks.append(Validation(plan, evaluator, bad_rows, progress))
        count = rows_to_answer(plan, evaluator.predictor.model, user_hooks)
        if count:
            hooks.append(Replies(count, plan, evaluator.predictor, bad_rows, progress))
    if options.validates or options.best_metric or options.early_stopping_patience:
        best = BestResult(plan, evaluator, [*hooks, *user_hooks])
        hooks.append(best)
        if options.epochs == "auto":
            hooks.append(AutoEpochs(plan, best, checkpointer, ranks))
    if evaluator.predictor.model.generates_replies:
        hooks.append(GroundingCheck(plan, evaluator.supervised()))
    if options.wandb_project:
        hooks.append(WeightsAndBiases(plan, ranks, progress))
    if options.save_path:
        hooks.append(Checkpointing(plan, ranks, checkpointer, progress, requests, best))
    if options.hub_repo:
        hooks.append(HubPush(options, ranks, checkpointer.writer, best))
    log_folder = log_folder_of(options)
    if log_folder:
        hooks.append(Report(log_folder, plan, evaluator.supervised(), progress, checkpointer.writer))

    named: dict[str, Hook] = {}
    seen: Counter[str] = Counter()
    for hook in [*hooks, *user_hooks]:  # built-in first, so that a user's class of the same name cannot take its state
        name = type(hook).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} {seen[name]}"] = hook
    for name, state in checkpointer.state.hooks.items():
        if name in named:
            named[name].load_state_dict(state)
        else:
            log.warning(f"the run had {_OPTIONS_BEHIND.get(name, f'the hook {name}')}, and goes on without it")
    return dict(sorted(named.items(), key=lambda item: item[1].priority))

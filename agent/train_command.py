"""Sets up the runs of `anytune train`, in the order that shows a mistake soonest."""

import gc
from collections.abc import Iterator
from functools import partial
from typing import Any

from anytune.agent.agent import DeepSpeedAgent
from anytune.agent.arguments import resolve_options, unstarted
from anytune.agent.checkpoints.manifest import LAST
from anytune.agent.checkpoints.reading import holds_checkpoint, step_folders
from anytune.agent.checkpoints.run_folder import RunFolder, refuse_if_locked
from anytune.agent.distributed.failures import failing_together
from anytune.agent.distributed.launch import init_distributed
from anytune.agent.factory import build_model, build_preview, check_decoders
from anytune.agent.hooks.runner import configured_hooks
from anytune.agent.objectives.choice import teachers_options
from anytune.agent.objectives.rewards import Rewards
from anytune.agent.run_plan import plan_run
from anytune.console import log
from anytune.errors import AnytuneError
from anytune.io.paths import StoragePath, os_errors_as
from anytune.options import TrainOptions


def make_agent(options: TrainOptions) -> DeepSpeedAgent:
    ranks = init_distributed()
    with failing_together():
        ranks.on_rank_zero(lambda: refuse_if_locked(options.save_path))  # a run that is ending may save once more
        plan = plan_run(options)
        _check_rewards(options)
        # fit locks the folder too, but only after the model has loaded.
        ranks.on_rank_zero(lambda: RunFolder(options, plan.resumed.place if plan.resumed else None).lock.release())
        return DeepSpeedAgent(build_model(options), plan)


def unfinished_stages(stages: list[dict[str, Any]]) -> Iterator[TrainOptions]:
    """Checks all stages that remain, and then yields the options of each. Train it before asking for the next."""
    ranks = init_distributed()
    with failing_together():
        with os_errors_as("cannot read save_path"):
            started = [n for n, values in enumerate(stages) if step_folders(StoragePath.of(values["save_path"]))]
        if started and not stages[0].get("resume"):
            remedy = "use --resume auto to resume from them, or choose another save_path"
            raise AnytuneError(f"{stages[started[0]]['save_path']} already holds checkpoints; {remedy}")
        first = max(started, default=0)  # a stage has finished if a later one has saved
        if len(set(ranks.all_gather_object(first))) > 1:
            raise AnytuneError("the ranks find different checkpoints to resume; save_path must be shared by all")
        root = StoragePath.of(stages[0]["save_path"]).parent
        ranks.on_rank_zero(lambda: _refuse_a_single_runs_folder(root))
        for number, values in enumerate(stages[first:], first + 1):
            _check_ahead(number, values, stages[: number - 1])

    for number, values in enumerate(stages[first:], first + 1):
        log.info(f"stage {number} of {len(stages)}")
        with failing_together():
            options = resolve_options(values, is_command=True)
        yield options
        ranks.on_rank_zero(partial(_point_last, root, f"stage-{number}/{LAST}"))
        gc.collect()


def _check_ahead(number: int, values: dict[str, Any], earlier: list[dict[str, Any]]) -> None:
    """A mistake in the last stage's options, rows or decoders should not wait for the others to train."""
    try:
        options = resolve_options(unstarted(values))
        if not options.data:
            raise AnytuneError("data is missing")
        if earlier and options.init_strict and not earlier[0].get("init_from"):
            new = options.encoders.keys() - {modality for stage in earlier for modality in stage.get("encoders", ())}
            if new:
                raise AnytuneError(f"encoders.{min(new)} is new in this entry; name it outside the list")
        plan_run(options)
        configured_hooks(options)
        check_decoders(options)
        _check_rewards(options)
        if options.objective == "distill" and options.teacher:
            build_preview(resolve_options(teachers_options(options)))
    except AnytuneError as error:
        raise AnytuneError(f"stages, entry {number}: {error}") from error


def _check_rewards(options: TrainOptions) -> None:
    if options.objective == "grpo":
        Rewards(options)


def _refuse_a_single_runs_folder(root: StoragePath) -> None:
    with os_errors_as(f"cannot read save_path {root}"):
        if step_folders(root) or holds_checkpoint(root):
            raise AnytuneError(f"{root} already holds the checkpoints of a single run; choose another save_path")


def _point_last(root: StoragePath, name: str) -> None:
    with os_errors_as(f"cannot write {root / LAST}"):
        (root / LAST).point_at(name)

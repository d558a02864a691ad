"""All that can be settled about a run before any weights load, so that most mistakes show within seconds."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anytune.agent.checkpoints.manifest import RunRecord
from anytune.agent.checkpoints.reading import Checkpoint
from anytune.agent.checkpoints.resume_point import AUTO, resume_point, step_names
from anytune.agent.ds_config import ROUND_ROBIN, EngineSettings, Supplied, configure
from anytune.agent.ds_json import DeepSpeedJson, read_ds_config
from anytune.agent.ranks import find_hardware
from anytune.console import log
from anytune.data.identity import identify
from anytune.data.jsonl import read_samples
from anytune.data.order import updates_per_epoch
from anytune.data.pairs import Pairing
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, listing
from anytune.options import TrainOptions

_FIXED_OPTIONS = {"seed", "max_length", "parse_control_tokens"}
_ADJUSTABLE_OPTIONS = {
    "component_lr",
    "optimizer_args",
    "scheduler_args",
    "lora_dropout",
    "align_weight",
    "denoise_weight",
}


@dataclass
class RunPlan:
    options: TrainOptions
    samples: list[Sample]
    val_samples: list[Sample]
    settings: EngineSettings
    resumed: Checkpoint | None
    seen: set[str] | None
    """With resume auto, the checkpoints that it chose among."""

    @property
    def steps_per_epoch(self) -> int:
        return updates_per_epoch(len(self.samples), self.settings.batch_size)

    @cached_property
    def record(self) -> RunRecord:
        options, settings, config = self.options, self.settings, self.settings.config
        weight_decay = config.get("optimizer", {}).get("params", {}).get("weight_decay", options.weight_decay or 0.0)
        return RunRecord(
            data=identify(self.samples) if self.samples else None,
            fixed={"batch_size": settings.batch_size, **options.model_dump(include=_FIXED_OPTIONS)},
            adjustable={
                **{name: getattr(settings, name) for name in ("lr", "total_steps", "warmup_steps", "precision")},
                "scheduler": settings.decay or config.get("scheduler", {}).get("type", options.scheduler),
                "weight_decay": weight_decay,
                "max_grad_norm": config["gradient_clipping"],
                **options.model_dump(mode="json", include=_ADJUSTABLE_OPTIONS, fallback=repr),
            },
        )


def plan_run(options: TrainOptions, supplied: Supplied | None = None, mpu: Any = None) -> RunPlan:
    config = read_ds_config(options.ds_config_path)
    if DeepSpeedJson(config, options).get(ROUND_ROBIN):
        log.warning(f"{ROUND_ROBIN} is turned off: it only changes speed, and it would scramble checkpoints")
    if options.val_steps and not options.val_data:
        raise AnytuneError("val_steps needs val_data")
    for name in ("save_steps", "save_epochs", "keep_last", "hub_repo"):
        if getattr(options, name) and not options.save_path:
            raise AnytuneError(f"{name} needs save_path")
    if options.log_each_rank and not (options.log_path or options.save_path):
        raise AnytuneError("log_each_rank needs log_path or save_path")
    pairing = Pairing.of(options)
    samples, val_samples = (
        read_samples(files, options.media_root, pairing) for files in (options.data, options.val_data)
    )
    settings = configure(config, options, len(samples), find_hardware(mpu), supplied)
    seen = step_names(options) if options.resume == AUTO else None
    plan = RunPlan(options, samples, val_samples, settings, resume_point(options), seen)
    if plan.resumed and plan.resumed.manifest.run:
        _compare(plan.resumed, plan.resumed.manifest.run, plan.record)
    return plan


def _compare(checkpoint: Checkpoint, then: RunRecord, now: RunRecord) -> None:
    refusals = [*_data_changes(then.data, now.data), *_changes(then.fixed, now.fixed)]
    if refusals:
        raise AnytuneError(
            listing(f"cannot resume {checkpoint}, as it would not see the same samples:", refusals)
            + "\nUndo the change, or start a new run from its weights with init_from."
        )
    if (step := checkpoint.manifest.step) > (total := now.adjustable["total_steps"]):
        raise AnytuneError(f"{checkpoint} is at step {step}, but this run ends at {total}; raise epochs or max_steps")
    if changes := _changes(then.adjustable, now.adjustable):
        log.warning(f"resuming with other settings, which apply from here on: {'; '.join(changes)}")


def _changes(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    shared = [(name, then[name], now[name]) for name in then if name in now]
    return [f"{name} was {_shown(old)}, and is {_shown(new)}" for name, old, new in shared if old != new]


def _shown(value: Any) -> str:
    return "not set" if value in (None, {}) else str(value)


def _data_changes(then: dict[str, Any] | None, now: dict[str, Any] | None) -> list[str]:
    if then is None or now is None:
        return [] if then == now else [f"data was {'given' if then else 'not given'}, and now is{' not' * (not now)}"]
    if then["rows"] != now["rows"]:
        return [f"the data had {then['rows']:,} rows, and has {now['rows']:,}"]
    if then["text"] != now["text"]:
        return ["the data has as many rows, but their text or their order has changed"]
    return ["the data names other media files, or one has changed its size"] * (then["media"] != now["media"])

"""Settles what it can about a run before any weights load, so that most mistakes show within seconds."""

from dataclasses import dataclass
from typing import Any

from anytune.agent.checkpoints.manifest import ReadingRecord, RunRecord
from anytune.agent.checkpoints.reading import Checkpoint
from anytune.agent.checkpoints.resume import AUTO, resume_point, step_names
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.launch import Hardware, find_hardware
from anytune.agent.engine.config import MIN_AUTO_INTERVAL, ROUND_ROBIN, EngineSettings, Supplied, configure
from anytune.agent.engine.json_config import DeepSpeedJson, read_ds_config
from anytune.console import log
from anytune.data.dataset import Dataset
from anytune.data.problems import REMEDY, refuse
from anytune.data.sampler import updates_per_epoch
from anytune.errors import AnytuneError, listing
from anytune.io.paths import without_password
from anytune.options import TrainOptions
from anytune.options.objectives import OPTIONS_OF

# A resumed run must keep the fixed options, and is warned about a change to the adjustable ones.
_FIXED = {"seed", "max_length", "parse_control_tokens", "chat_template_args", "streaming", "val_split"}
_ADJUSTABLE = {"component_lr", "optimizer_args", "scheduler_args", "lora_dropout", "align_weight", "denoise_weight"}
_ADJUSTABLE |= {"augment"}
_NEEDS = {
    ("save_steps", "save_epochs", "keep_last", "hub_repo"): ("save_path",),
    ("log_each_rank", "skip_bad_rows"): ("log_path", "save_path"),
    ("val_split",): ("data",),
}
_HAS_REFERENCE = "the use of a reference"
_AUTO_VAL_SPLIT, _AUTO_VAL_ROWS = 0.1, 1000


@dataclass
class RunPlan:
    options: TrainOptions
    data: Dataset
    val: Dataset
    ds_config: dict[str, Any]
    """As the user wrote it."""
    hardware: Hardware
    settings: EngineSettings
    resumed: Checkpoint | None
    resume_candidates: set[str] | None
    """With resume auto, the checkpoints that it chose among."""

    @property
    def steps_per_epoch(self) -> int:
        """A stream is one epoch."""
        if self.data.rows is None:
            return self.settings.total_steps
        return updates_per_epoch(self.data.rows, self.settings.batch_size)

    def take_resumed(self, ranks: Ranks) -> Checkpoint | None:
        """Returns the checkpoint to resume, and lets go of it, so that any files downloaded for it can be deleted."""
        resumed, self.resumed = self.resumed, None
        if len(set(ranks.all_gather_object(resumed and resumed.manifest.step))) > 1:
            raise AnytuneError("the ranks find different checkpoints to resume; save_path must be shared by all")
        return resumed

    def logged_settings(self) -> dict[str, Any]:
        """Returns every option with its final value, and without passwords, for logs that others may read."""
        values = self.options.model_dump(mode="json", fallback=lambda value: f"({type(value).__name__})")
        values |= self._adjustable() | {"batch_size": self.settings.batch_size}
        return {name: without_password(value) if isinstance(value, str) else value for name, value in values.items()}

    def record(self) -> RunRecord:
        """Returns what a checkpoint stores about the run."""
        fixed = {
            "batch_size": self.settings.batch_size,
            "data_weights": self.data.weights,
            "shuffle_window": self.options.shuffle_window if self.options.streaming else None,
            **self.options.model_dump(include=_FIXED),
        }
        if self.options.objective != "supervised":
            fixed |= {"objective": self.options.objective, _HAS_REFERENCE: self.options.has_reference}
        data = self.data.identity | {"left_out": self.data.left_out} if self.data else None
        if data and self.data.rows and self.data.is_large:
            # Its files are not all decoded before step 1, so some may have to be mended before the run can end.
            data["names"] = self.data.scan.digests["names"]
        return RunRecord(data=data, fixed=fixed, adjustable=self._adjustable(), plateau_step=self.settings.plateau_step)

    def reading(self) -> ReadingRecord:
        """Returns how the rows are read, so that evaluation need not be told again."""
        values = self.options.model_dump(include=set(ReadingRecord.model_fields))
        mappings = [set((self.options.columns | one.columns).items()) for one in self.options.data]
        if mappings:  # another dataset's column of the same name may hold something else
            values["columns"] = dict(sorted(set.intersection(*mappings)))
        return ReadingRecord(**values)

    def _adjustable(self) -> dict[str, Any]:
        options, settings, config = self.options, self.settings, self.settings.config
        weight_decay = config.get("optimizer", {}).get("params", {}).get("weight_decay", options.weight_decay or 0.0)
        return {
            **{name: getattr(settings, name) for name in ("lr", "total_steps", "warmup_steps", "precision")},
            "scheduler": settings.decay or config.get("scheduler", {}).get("type", options.scheduler),
            "weight_decay": weight_decay,
            "max_grad_norm": config["gradient_clipping"],
            **options.model_dump(mode="json", include=_ADJUSTABLE | set(OPTIONS_OF[options.objective]), fallback=repr),
        }


def plan_run(options: TrainOptions, supplied: Supplied | None = None, mpu: Any = None) -> RunPlan:
    config = read_ds_config(options.ds_config_path)
    if DeepSpeedJson(config, options).get(ROUND_ROBIN):
        log.warning(f"{ROUND_ROBIN} is turned off: it only changes speed, and it would scramble checkpoints")
    _check_combinations(options)

    hardware = find_hardware(mpu)
    val = Dataset(options, "val_data")
    data = Dataset(options, "data", held_out=val)
    candidates = step_names(options) if options.resume == AUTO else None
    if not options.skip_bad_rows:
        refuse([*data.scan.problems.values(), *val.scan.problems.values()], REMEDY)
    if options.epochs == "auto":
        options = _complete_auto(options, data.scan.rows, configure(config, options, data.rows, hardware, supplied))

    resumed = resume_point(options)
    saved = resumed.manifest.run if resumed else None
    val.exclude(val.scan.problems)
    if not (saved and saved.data):
        data.exclude(data.scan.problems)
        if options.val_split:
            data.hold_out(options.val_split)
    elif saved.data.get("left_out") and saved.data["rows"] == data.scan.rows:
        data.exclude_packed(saved.data["left_out"])  # and no other rows, or the sample order would change
    if options.val_split:
        val = data.held_out()

    settings = configure(config, options, data.rows, hardware, supplied)
    plan = RunPlan(options, data, val, config, hardware, settings, resumed, candidates)
    if resumed and saved:
        settings.end_after_plateau(saved.plateau_step)
        _check_resumable(resumed, saved, plan.record(), options.skip_bad_rows)
    return plan


def _check_combinations(options: TrainOptions) -> None:
    options.check_rewards()
    for names, needed in _NEEDS.items():
        for name in names:
            if getattr(options, name) and not any(getattr(options, other) for other in needed):
                raise AnytuneError(f"{name} needs {' or '.join(needed)}")
    for name in ("val_steps", "val_replies"):
        if getattr(options, name) and not options.validates:
            raise AnytuneError(f"{name} needs val_data or val_split")
    if options.streaming and (options.epochs or options.save_epochs or not (options.max_steps and options.data)):
        raise AnytuneError("streaming needs data and max_steps; it has no length, so takes no epochs or save_epochs")
    if options.val_split and options.streaming:
        raise AnytuneError("val_split cannot hold rows out of a stream; give val_data")
    if options.epochs == "auto" and not (options.data and options.save_path):
        raise AnytuneError("epochs auto needs data, and a save_path in which to keep the best weights")


def _complete_auto(options: TrainOptions, rows: int, settings: EngineSettings) -> TrainOptions:
    """Fills in the options that epochs auto depends on, where the user has not."""
    chosen: dict[str, Any] = {}
    if not (options.val_data or options.val_split):
        chosen["val_split"] = min(_AUTO_VAL_SPLIT, _AUTO_VAL_ROWS / rows)
    if not options.val_steps:  # twice in an epoch
        chosen["val_steps"] = max(updates_per_epoch(rows, 2 * settings.batch_size), MIN_AUTO_INTERVAL)
        if options.encoders and all(options.readout.get(name, "none") != "none" for name in options.encoders):
            chosen["val_steps"] = MIN_AUTO_INTERVAL  # the LM has little left to learn, however many rows there are
    return options.model_copy(update=chosen)


def _check_resumable(checkpoint: Checkpoint, saved: RunRecord, current: RunRecord, skip_bad_rows: bool) -> None:
    supervised = {"objective": "supervised"}
    refusals = _changes(supervised | saved.fixed, supervised | current.fixed)
    if current.fixed["val_split"] and not saved.fixed.get("val_split"):
        refusals = ["it has trained on all of its rows, so none can be held out; to validate, give val_data"]
    data_change = _data_change(saved.data, current.data, skip_bad_rows)
    if data_change:
        refusals.insert(0, data_change)
    if refusals:
        raise AnytuneError(
            listing(f"cannot resume {checkpoint}, as it would not see the same samples:", refusals)
            + "\nUndo the change, or start a new run from its weights with init_from."
        )

    step, total = checkpoint.manifest.step, current.adjustable["total_steps"]
    if step > total:
        raise AnytuneError(f"{checkpoint} is at step {step}, but this run ends at {total}; raise epochs or max_steps")
    changes = _changes(saved.adjustable, current.adjustable)
    if changes:
        log.warning(f"resuming with other settings, which apply from here on: {'; '.join(changes)}")


def _changes(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    changes = []
    for name in saved:
        if name in current and saved[name] != current[name]:
            old, new = ("not set" if value in (None, {}) else value for value in (saved[name], current[name]))
            changes.append(f"{name} was {old}, and is {new}")
    return changes


def _data_change(saved: dict[str, Any] | None, current: dict[str, Any] | None, skip_bad_rows: bool) -> str | None:
    if saved == current:
        return None
    if saved is None:
        return "data was not given, and now is"
    if current is None:
        return "data was given, and now is not"
    if None in (saved["rows"], current["rows"]):
        return "the stream's shards or its first rows have changed" if saved["text"] != current["text"] else None
    if saved["rows"] != current["rows"]:
        return f"the data had {saved['rows']:,} rows, and has {current['rows']:,}"
    if saved["text"] != current["text"]:
        return "the data has as many rows, but their text or their order has changed"
    if saved["media"] != current["media"]:
        change = "the data names other media files, or one has changed its size"
        if saved.get("names") and saved["names"] == current.get("names"):
            log.warning("media files of the data have changed their size; they are taken to be mended")
            return None
        if not skip_bad_rows:
            return f"{change}; if a file was mended, --skip_bad_rows true accepts that"
        log.warning(change)  # a file may have gone bad, and its row will be skipped
    return None

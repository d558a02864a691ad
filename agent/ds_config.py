"""Completing the DeepSpeed JSON from the options, in a pure function."""

import math
from dataclasses import dataclass
from typing import Any, get_args

from anytune.agent.ds_json import ACCUMULATION, MICRO_BATCH, DeepSpeedJson
from anytune.errors import AnytuneError
from anytune.options import STAGES, Precision, TrainOptions

_PEAK_LR_KEYS = {"warmuplr": "warmup_max_lr", "warmupdecaylr": "warmup_max_lr", "onecycle": "cycle_max_lr"}
# DeepSpeed's own buckets hold 5e8 elements, which is gigabytes more than a delta's gradients need.
_ZERO_DEFAULTS = {"reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}


@dataclass(frozen=True)
class Hardware:
    world_size: int
    precision: Precision  # the best that the device has
    has_gpu: bool


@dataclass(frozen=True)
class EngineSettings:
    config: dict[str, Any]
    """For `deepspeed.initialize`. Without a scheduler block, the schedule is `lr_factor`."""
    total_steps: int
    warmup_steps: int
    batch_size: int
    micro_batch_size: int
    micro_batch_tokens: int
    lr: float
    precision: Precision

    @property
    def zero_stage(self) -> int:
        return self.config.get("zero_optimization", {}).get("stage", 0)

    def lr_factor(self, updates_done: int) -> float:
        """Linear up, then linear down. Unlike DeepSpeed's schedules, it spends no update at a rate of zero."""
        if updates_done < self.warmup_steps:
            return (updates_done + 1) / self.warmup_steps
        return max(0, self.total_steps - updates_done) / (self.total_steps - self.warmup_steps)


def configure(config: dict[str, Any], options: TrainOptions, rows: int | None, hardware: Hardware) -> EngineSettings:
    """Fills in what the JSON leaves out or marks "auto". What it does say stands, and no option may contradict it."""
    json = DeepSpeedJson(config, options)
    batch_size, micro_batch_size = _batch_sizes(json, hardware.world_size)
    total = _total_steps(options, rows, batch_size)
    rate = 0.03 if options.warmup_rate is None else options.warmup_rate
    warmup = min(max(10, int(rate * total + 1e-9)), total // 2)
    lr = _optimizer(json)
    if json.get("scheduler") is not None:
        warmup = _scheduler(json, lr, total, warmup)
    json.settle("gradient_clipping", "max_grad_norm", default=1.0)
    precision = _precision(json, hardware)
    _zero(json, hardware)
    if precision == "fp16" and not json.get("zero_optimization.stage"):
        raise json.error("in fp16 without ZeRO, DeepSpeed does not scale the loss, and gradients vanish; use stage 1")
    tokens = options.micro_batch_tokens or (4096 if hardware.has_gpu else 1024)
    return EngineSettings(json.finished(), total, warmup, batch_size, micro_batch_size, tokens, lr, precision)


def choose_precision(config: dict[str, Any], options: TrainOptions, hardware: Hardware) -> Precision:
    return _precision(DeepSpeedJson(config, options), hardware)


def _batch_sizes(json: DeepSpeedJson, ranks: int) -> tuple[int, int]:
    batch = json.agreed("train_batch_size", "batch_size", whole=True)
    micro = json.agreed(MICRO_BATCH, "micro_batch_size", whole=True)
    accumulation = json.number(ACCUMULATION, whole=True)
    if micro and accumulation:
        implied = micro * accumulation * ranks
        stated = f"{MICRO_BATCH} {micro} x {ACCUMULATION} {accumulation} x {ranks} ranks = {implied}"
        if batch not in (None, implied):
            if json.options.batch_size:
                raise json.conflict("batch_size", stated)
            raise json.error(f"train_batch_size is {batch}, but {stated}")
        batch = implied
    batch = batch or 16
    share = math.ceil(batch / ranks)
    micro = min(micro or math.ceil(share / (accumulation or 1)), share)
    accumulation = math.ceil(share / micro)
    # DeepSpeed insists on this product. The agent does the real split, which may be uneven.
    json.tree |= {"train_batch_size": micro * accumulation * ranks, MICRO_BATCH: micro, ACCUMULATION: accumulation}
    json.tree.pop("managed_gradient_accumulation", None)
    return batch, micro


def _total_steps(options: TrainOptions, rows: int | None, batch_size: int) -> int:
    limits = [options.max_steps] if options.max_steps else []
    if rows and (options.epochs or not limits):
        limits.append((options.epochs or 1) * math.ceil(rows / batch_size))
    if not limits:
        raise AnytuneError("the schedule needs the run's length: give data, or total_steps for a loop of your own")
    return min(limits)


def _optimizer(json: DeepSpeedJson) -> float:
    """Completes the optimizer block, and returns the peak learning rate."""
    # With the usual eps of 1e-8, Adam turns the rounding error of a gradient near zero into a sizeable step, and
    # rounding is what differs between numbers of ranks.
    json.fill("optimizer", {"type": "AdamW", "params": {"eps": 1e-6}})
    peak_key = _PEAK_LR_KEYS.get(str(json.get("scheduler.type")).lower())
    if isinstance(peaks := json.get(f"scheduler.params.{peak_key}"), list) and len(peaks) == 1:
        json.set(f"scheduler.params.{peak_key}", peaks[0])  # a rate for each parameter group, and there is one
    peak = json.agreed(f"scheduler.params.{peak_key}", "lr") if peak_key else None
    base = json.agreed("optimizer.params.lr", "lr")
    lr = next(value for value in (peak, base, STAGES[json.options.stage].lr) if value is not None)
    if not lr:
        raise json.error("the learning rate is 0, so nothing would learn")
    json.fill("optimizer.params.lr", lr)
    json.settle("optimizer.params.weight_decay", "weight_decay", default=0.0)
    if json.get("optimizer.type").lower() in ("adam", "adamw"):
        json.fill("optimizer.params.torch_adam", True)  # DeepSpeed's own Adam needs a compiler
        if json.get("optimizer.params.torch_adam") and json.get("optimizer.params.bias_correction"):
            del json.tree["optimizer"]["params"]["bias_correction"]  # torch always corrects, and lacks the argument
    json.fill("zero_allow_untested_optimizer", True)
    return lr


def _scheduler(json: DeepSpeedJson, lr: float, total: int, warmup: int) -> int:
    """Completes the user's scheduler block, and returns its warm-up."""
    options, kind = json.options, json.get("scheduler.type")
    json.fill("scheduler.params", {})
    if peak_key := _PEAK_LR_KEYS.get(kind.lower()):
        json.fill(f"scheduler.params.{peak_key}", lr)
    if options.lr and kind == "LRRangeTest":
        raise json.conflict("lr", f"scheduler.type = {kind}", "or the scheduler block")
    if not kind.startswith("Warmup"):
        if options.warmup_rate is not None:
            raise json.conflict("warmup_rate", f"scheduler.type = {kind}", "or the scheduler block")
        return 0

    stated = json.number("scheduler.params.warmup_num_steps", whole=True)
    if options.warmup_rate is not None and stated not in (None, warmup):
        raise json.conflict("warmup_rate", f"scheduler.params.warmup_num_steps = {stated} (it gives {warmup})")
    warmup = stated or max(1, warmup)
    json.set("scheduler.params.warmup_num_steps", warmup)
    if kind == "WarmupCosineLR":
        json.fill("scheduler.params.warmup_min_ratio", 1 / warmup)
    else:
        json.fill("scheduler.params.warmup_min_lr", lr / warmup)

    if kind != "WarmupLR":
        length = json.number("scheduler.params.total_num_steps", whole=True) or total
        flag = "max_steps" if options.max_steps == total else "epochs" if options.epochs else None
        if flag and length != total:
            raise json.conflict(flag, f"scheduler.params.total_num_steps = {length} (the run has {total} steps)")
        if length < total:
            raise json.error(f"scheduler.params.total_num_steps is {length}, but the run has {total} steps")
        json.set("scheduler.params.total_num_steps", length)
    return warmup


def _precision(json: DeepSpeedJson, hardware: Hardware) -> Precision:
    stated = {half: json.get(f"{half}.enabled") for half in ("bf16", "fp16")}
    for half, enabled in stated.items():
        if not isinstance(enabled, bool | None):
            raise json.error(f'{half}.enabled should be true, false or "auto", not {enabled!r}')
    if all(stated.values()):
        raise json.error("bf16 and fp16 are both enabled")
    allowed = [p for p in get_args(Precision) if stated.get(p) or (not any(stated.values()) and stated.get(p) is None)]
    asked = json.options.precision
    if asked and asked not in allowed:
        half = next((half for half in stated if stated[half]), asked)
        raise json.conflict("precision", f"{half}.enabled = {str(stated[half]).lower()}")
    precision = asked or (hardware.precision if hardware.precision in allowed else allowed[0])
    if precision == "fp16" and not hardware.has_gpu:
        raise AnytuneError("fp16 needs a GPU; on a CPU use fp32 or bf16")
    for half in stated:
        json.set(f"{half}.enabled", half == precision)
    return precision


def _zero(json: DeepSpeedJson, hardware: Hardware) -> None:
    stage = json.get("zero_optimization.stage")
    if stage is not None and (type(stage) is not int or not 0 <= stage <= 3):
        raise json.error(f"zero_optimization.stage should be 0, 1, 2 or 3, not {stage!r}")
    for key, size in _ZERO_DEFAULTS.items() if stage else ():
        json.fill(f"zero_optimization.{key}", size)
    for block in ("offload_optimizer", "offload_param"):
        if json.get(f"zero_optimization.{block}"):
            json.fill(f"zero_optimization.{block}.pin_memory", hardware.has_gpu)

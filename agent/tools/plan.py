"""`anytune plan`: a run's memory under each preset, predicted without loading weights, and its duration."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import islice
from statistics import mean
from typing import Any

import psutil
import torch
from tqdm import tqdm

from anytune.agent.agent import DeepSpeedAgent
from anytune.agent.arguments import resolve_options
from anytune.agent.census import format_bytes
from anytune.agent.distributed.failures import failing_together
from anytune.agent.distributed.launch import DTYPES, Hardware, find_device, find_hardware, init_distributed
from anytune.agent.engine.config import EngineSettings, configure
from anytune.agent.engine.json_config import read_ds_config
from anytune.agent.engine.startup import prepare_deepspeed
from anytune.agent.factory import build_model, build_without_weights
from anytune.agent.objectives.choice import check_objective, teachers_options
from anytune.agent.objectives.reference import Reference
from anytune.agent.preflight.checks import check_model
from anytune.agent.run_plan import plan_run
from anytune.console import log, table
from anytune.data.dataset import Dataset
from anytune.data.prefetch import worker_count
from anytune.data.sample import Sample
from anytune.data.selection import rows_to_check, rows_to_read
from anytune.errors import AnytuneError, plural
from anytune.io.background import SHARD_BYTES
from anytune.models.inventory import named_tensors
from anytune.options import TrainOptions

_ROWS_MEASURED = 256
_USABLE_FRACTION = 0.9  # of a device's memory
_CUDA_CONTEXT_BYTES = 10**9
_GPUS_PER_MACHINE = 8  # where the plan is not for this machine
_REDUCE_BUCKET_SIZE, _MAX_LIVE_PARAMETERS = 5 * 10**7, 10**9  # ZeRO's settings, in elements
_STATE_BYTES = 16  # for each trained weight, in fp32: Adam's two moments, the master weight and its gradient
_NF4_BYTES = 0.516  # for each weight, with its share of the scales
_PRESETS = ("zero0", "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")
_RECOMPUTE = " --activation_checkpointing"
_FAST_TO_SLOW = [preset + flag for preset in ("zero2", "zero3") for flag in ("", _RECOMPUTE)]
_FAST_TO_SLOW += ["zero2_offload" + _RECOMPUTE, "zero3_offload" + _RECOMPUTE]
# The timed updates get their samples directly, and write nothing.
_UNUSED_WHEN_TIMING = {
    *("data", "data_weights", "val_data", "val_steps", "streaming", "epochs", "resume", "skip_bad_rows", "hooks"),
    *("val_replies", "save_path", "save_steps", "save_epochs", "keep_last", "hub_repo", "log_path"),
    *("log_each_rank", "wandb_project", "normalize", "val_split", "augment"),
}


@dataclass(frozen=True)
class Memory:
    """Bytes on each device."""

    preset: str
    ranks: int
    weights: int
    optimizer: int  # including the gradients
    activations: int
    runtime: int

    @property
    def bytes(self) -> int:
        return self.weights + self.optimizer + self.activations + self.runtime


@dataclass(frozen=True)
class HostMemory:
    """Bytes in the main memory of rank 0's machine. Mapped files are left out, as the kernel can drop their pages."""

    preset: str
    ranks: int
    processes: int  # with CPU ranks, this is all that they train with
    offload: int
    loading: int
    saving: int

    @property
    def bytes(self) -> int:
        return self.processes + self.offload + max(self.loading, self.saving)


class Forecast:
    """Predicts memory for this machine, or with `gpu_gb`, for GPUs of that size."""

    def __init__(self, options: TrainOptions, ranks: Sequence[int], gpu_gb: float | None) -> None:
        if options.is_custom_model:
            raise AnytuneError("a custom model cannot be sized without being built; anytune census counts it")
        self._options, self._data = options, Dataset(options, "data")
        if gpu_gb:
            self._hardware, self._device_bytes = Hardware(1, "bf16", has_gpu=True), int(gpu_gb * 1e9)
            self._host_bytes, self._gpus_per_machine = math.inf, _GPUS_PER_MACHINE
        else:
            self._hardware, self._device_bytes = find_hardware(), psutil.virtual_memory().total
            self._host_bytes, self._gpus_per_machine = self._device_bytes, torch.cuda.device_count()
            if self._hardware.has_gpu:
                self._device_bytes = torch.cuda.get_device_properties(find_device()).total_memory
        has_gpu = self._hardware.has_gpu
        self._presets = [preset for preset in _PRESETS if has_gpu or not preset.endswith("offload")]
        self._settings = self._configure(ranks)

        settings = next(iter(self._settings.values()))
        self._precision = settings.precision
        steps = min(settings.total_steps, max(1, _ROWS_MEASURED // settings.batch_size)) if self._data else 0
        batches = islice(self._data.updates(settings.batch_size, 0, None), steps)
        samples = (entry for batch in batches for entry in batch.entries if isinstance(entry, Sample))
        model, self._activations = build_without_weights(options, self._precision, samples, has_gpu)
        check_model(model, options)
        check_objective(model, options)

        entries, quantized = named_tensors(model).values(), self._activations.quantized_weights()
        frozen = [entry for entry in entries if not entry.tensor.requires_grad]
        self._trainable = sum(entry.tensor.numel() for entry in entries if entry.tensor.requires_grad)
        # ZeRO-3 shards neither quantised weights nor frozen encoders.
        self._replicated = _NF4_BYTES * sum(weight.numel() for weight in quantized)
        self._replicated += sum(entry.tensor.nbytes for entry in frozen if entry.component.replicated)
        self._sharded = sum(e.tensor.nbytes for e in frozen if not e.component.replicated and e.tensor not in quantized)
        self._checkpoint = {
            "delta": 4 * self._trainable + sum(e.tensor.nbytes for e in frozen if e.component.source is None),
            "resume_state": 8 * self._trainable if options.save_resume_state else 0,
        }
        # DPO runs the reference of a whole LM before step 1, and GRPO keeps its copy on the host.
        reference, self._host_copy = Reference(model), 0
        if options.has_reference and not (
            reference.includes_lm and options.objective == "dpo" and not options.streaming
        ):
            self._checkpoint["delta"] += reference.nbytes
            if reference.includes_lm and has_gpu:
                self._host_copy = reference.nbytes
            else:
                self._replicated += reference.nbytes
        if options.objective == "distill" and options.teacher:
            teacher, _ = build_without_weights(resolve_options(teachers_options(options)), self._precision, (), has_gpu)
            self._replicated += sum(parameter.nbytes for parameter in teacher.parameters())
        with suppress(AnytuneError):  # only its memory counts here, and this machine's GPU need not be usable
            prepare_deepspeed()
        largest = max(entry.tensor.nbytes for entry in entries)
        # The model's weights are views of one buffer, which is as large as the largest of them.
        self._process = psutil.Process().memory_info().rss - largest
        self._runtime = _CUDA_CONTEXT_BYTES if has_gpu else self._process
        # The LM goes to its device tensor by tensor, and a separate encoder as a whole.
        self._loading = largest
        if has_gpu and options.encoders:
            self._loading += sum(entry.tensor.nbytes for entry in entries if entry.component.kind == "encoder")

    def _configure(self, world_sizes: Sequence[int]) -> dict[int, EngineSettings]:
        """Leaves out the world sizes that the DeepSpeed config forbids, as when it states all three batch sizes."""
        options, settings, errors = self._options, {}, []
        if not self._data:
            options = options.model_copy(update={"max_steps": 1})
        for ranks in world_sizes:
            hardware = replace(self._hardware, dp_size=ranks)
            try:
                settings[ranks] = configure(read_ds_config(options.ds_config_path), options, self._data.rows, hardware)
            except AnytuneError as error:
                errors.append(error)
        if not settings:
            raise errors[0]
        return settings

    def _memory(self, preset: str, ranks: int, checkpointing: bool) -> Memory:
        stage, settings = int(preset.removeprefix("zero")[0]), self._settings[ranks]
        share = 0 if preset.endswith("offload") else 1 / ranks  # of a sharded tensor, on each device
        itemsize = DTYPES[settings.precision].itemsize
        gradients: float = itemsize * self._trainable
        weights = self._sharded + gradients
        states: float = _STATE_BYTES * self._trainable
        if stage >= 1:
            states *= share
        elif itemsize == 4:
            states = 12 * self._trainable  # there are no master weights, but the gradients are copied to be reduced
        if stage >= 2:
            gradients *= share
        if stage >= 1 and self._hardware.has_gpu:  # on a CPU, the unused part of the bucket is never paged in
            gradients += itemsize * _REDUCE_BUCKET_SIZE
        if stage == 3 and share < 1:
            weights = weights * share + min(weights, itemsize * _MAX_LIVE_PARAMETERS)
        limits = settings.micro_batch_size, settings.micro_batch_tokens
        training = self._activations.peak_bytes(ranks, settings.batch_size, limits, checkpointing)
        activations = max(training, self._activations.encoder_peak_bytes)
        parts = self._replicated + weights, gradients + states, activations, self._runtime
        return Memory(preset, ranks, *map(int, parts))

    def _host_memory(self, device: Memory) -> HostMemory:
        preset, ranks, offload = device.preset, device.ranks, 0.0
        if self._hardware.has_gpu:
            local_ranks = min(ranks, self._gpus_per_machine)
            processes = local_ranks * (self._process + self._host_copy)
        else:
            local_ranks, processes = ranks, ranks * device.bytes
        if preset.endswith("offload"):  # DeepSpeed also keeps the weights and gradients in the run's precision there
            offload = (_STATE_BYTES + 2 * DTYPES[self._precision].itemsize) * self._trainable
        if preset == "zero3_offload":
            offload += self._sharded
        saving = min(SHARD_BYTES, sum(self._checkpoint.values()))
        loading = local_ranks * self._loading
        return HostMemory(preset, ranks, processes, int(offload * local_ranks / ranks), loading, saving)

    def _recommend(self, ranks: int) -> str | None:
        """Returns the flags of the fastest choice that fits both the device and the host."""
        for choice in _FAST_TO_SLOW:
            preset = choice.removesuffix(_RECOMPUTE)
            if preset not in self._presets:
                continue
            device = self._memory(preset, ranks, _RECOMPUTE in choice)
            fits_host = self._host_memory(device).bytes <= _USABLE_FRACTION * self._host_bytes
            if fits_host and device.bytes <= _USABLE_FRACTION * self._device_bytes:
                return f"--ds_config_path {choice}"
        return None

    def _row(self, preset: str) -> list[Memory]:
        return [self._memory(preset, ranks, self._options.activation_checkpointing) for ranks in self._settings]

    def _table(self, rows: Iterable[Iterable[Memory | HostMemory]]) -> str:
        cells = [["preset", *(plural(ranks, "rank") for ranks in self._settings)]]
        for preset, row in zip(self._presets, rows, strict=True):
            cells.append([preset, *(format_bytes(one.bytes) for one in row)])
        return table(cells)

    def to_dict(self) -> dict[str, Any]:
        devices = [one for preset in self._presets for one in self._row(preset)]
        return {
            "memory": [asdict(one) | {"bytes": one.bytes} for one in devices],
            "host_memory": [asdict(one) | {"bytes": one.bytes} for one in map(self._host_memory, devices)],
            "checkpoint": self._checkpoint,
            "recommended": [{"ranks": ranks, "flags": self._recommend(ranks)} for ranks in self._settings],
        }

    def __str__(self) -> str:
        device, scope = ("a GPU", "on each GPU") if self._hardware.has_gpu else ("the CPU", "in all")
        rows = "the rows of the first updates" if self._data else "rows as long as max_length"
        devices = [self._row(preset) for preset in self._presets]
        lines = [f"peak memory of each rank, on {device} in {self._precision}, for {rows}", self._table(devices)]
        lines.append(_breakdown(self._row("zero2")[0]))
        if self._options.decoders:
            lines.append("the decoders' own memory is not counted")
        hosts = [[self._host_memory(one) for one in row] for row in devices]
        machine = "a machine with all the ranks"
        if self._hardware.has_gpu:
            machine = f"each machine, with up to {plural(self._gpus_per_machine, 'GPU')}"
        lines += [f"\npeak host memory of {machine}", self._table(hosts), _breakdown(hosts[-1][-1])]
        delta, resume_state = map(format_bytes, self._checkpoint.values())
        lines.append(f"\na checkpoint: {delta}, and {resume_state} to resume from it")
        lines.append(f"\nrecommended for {format_bytes(self._device_bytes)} {scope}:")
        nothing = "nothing fits; try more ranks, --quantize nf4, or a lower micro_batch_tokens or max_length"
        lines += [f"  {plural(ranks, 'rank')}: {self._recommend(ranks) or nothing}" for ranks in self._settings]
        return "\n".join(lines)


def _breakdown(memory: Memory | HostMemory) -> str:
    sizes = {name: size for name, size in asdict(memory).items() if name not in ("preset", "ranks")}
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items())
    return f"{memory.preset} on {plural(memory.ranks, 'rank')}: {parts}"


@dataclass(frozen=True)
class Estimate:
    ranks: int
    steps: int
    step_seconds: float  # once the features are in the cache
    preparing_seconds: float  # the check before step 1, and what filling the cache adds to the first epoch

    @property
    def seconds(self) -> float:
        return self.preparing_seconds + self.steps * self.step_seconds

    def __str__(self) -> str:
        preparing, total = map(tqdm.format_interval, (self.preparing_seconds, self.seconds))
        return (
            f"about {total} on {plural(self.ranks, 'rank')}, without validation and saving: {preparing} to check rows "
            f"and fill the cache, and {plural(self.steps, 'step')} of {self.step_seconds:.2f} s"
        )


def estimate(options: TrainOptions, steps: int) -> Estimate:
    """Times `steps` real updates after one for warm-up, and extrapolates to the whole run. Nothing is saved."""
    ranks = init_distributed()
    if options.epochs == "auto":
        log.info("epochs auto has no fixed length, so the time is that of one epoch")
        options = options.model_copy(update={"epochs": 1, "val_steps": None, "val_replies": None})
    with failing_together():
        plan = plan_run(options.model_copy(update={"resume": None}))
    total_steps, model = plan.settings.total_steps, build_model(options)
    args = options.model_dump(exclude_unset=True, exclude=_UNUSED_WHEN_TIMING)
    updates = max(total_steps, 2 * steps + 1)  # a batch may be timed twice
    agent = DeepSpeedAgent(model, args | {"max_steps": updates, "logging_step": updates + 1})
    batch_size = plan.settings.batch_size
    check_times, batches = [], []
    for batch in islice(plan.data.updates(batch_size, 0, None), min(steps + 1, total_steps)):
        samples = [entry for entry in ranks.local_slice(batch.entries) if isinstance(entry, Sample)]
        start = time.perf_counter()
        reports = list(model.prepare(samples, worker_count(options.workers)))
        check_times.append(time.perf_counter() - start)
        if options.skip_bad_rows:
            samples = [sample for sample, report in zip(samples, reports, strict=True) if not report.problem]
        batches.append(samples)
    checked_rows = rows_to_check(plan.data, rows_to_read(plan.data, batch_size, 0, total_steps))
    preparing = mean(check_times) * len(checked_rows) / batch_size

    # The first epoch encodes the media, and later ones find their features in the cache.
    first_epoch = batches[: plan.steps_per_epoch]
    step_seconds = first_seconds = _time_updates(agent, first_epoch)
    if total_steps > plan.steps_per_epoch:
        model.flush_caches()
        step_seconds = _time_updates(agent, batches[:steps], is_warm=True)
        preparing += max(0.0, first_seconds - step_seconds) * plan.steps_per_epoch
    return Estimate(ranks.world_size, total_steps, step_seconds, preparing)


def _time_updates(agent: DeepSpeedAgent, batches: list[list[Sample]], is_warm: bool = False) -> float:
    """Returns the mean seconds of an update. Until the agent `is_warm`, the first is left out if there are others."""
    times = []
    for samples in batches:
        start = time.perf_counter()
        agent.train_model(samples)
        times.append(time.perf_counter() - start)
    if not is_warm and len(times) > 1:
        del times[0]
    return mean(times)

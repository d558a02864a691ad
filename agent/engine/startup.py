"""Starts the engine (first half), and reads and writes its weights (second half). Only this file imports DeepSpeed."""

import logging
import os
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.gpu import has_gpu
from anytune.agent.engine.config import EngineSettings
from anytune.agent.engine.optimizer import Optimization, optimizer_note
from anytune.agent.engine.refusals import explaining_refusals, refuse_model_parallelism
from anytune.console import ConsoleHandler, log
from anytune.errors import AnytuneError
from anytune.models.inventory import named_tensors
from anytune.models.kernels.summary import kernel_notes, kernels_line
from anytune.models.protocol import TunableModel

_NOISE = ("Attempting to get learning rate from scheduler", "untested optimizer", "Invalidate trace cache", "OVERFLOW!")
# An engine's hooks stay on its model, and would corrupt a second engine's gradients.
_MODELS_WITH_ENGINE: WeakSet[nn.Module] = WeakSet()


@cache
def prepare_deepspeed() -> Any:
    """Imports and returns DeepSpeed, set up for this machine. Call it before another library imports DeepSpeed."""
    # DeepSpeed must pick the device that we picked.
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if has_gpu() else "cpu")
    with redirect_stdout(sys.stderr):
        import deepspeed

    # On a CPU it would compile this for minutes, or fail without a compiler. Gloo does the same job.
    # Nothing else reads the table, and filling it takes over a second.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False
    handler = ConsoleHandler()
    handler.addFilter(lambda record: not any(noise in record.getMessage() for noise in _NOISE))
    logging.getLogger("DeepSpeed").handlers = [handler]
    # These are about calls that DeepSpeed makes, which a user can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # torch cannot see the optimizer's steps through DeepSpeed's wrappers, and the schedule moves on past skipped ones.
    warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before", UserWarning)
    return deepspeed


def check_config(config: dict[str, Any], source: str) -> None:
    """Lets DeepSpeed read a config, for one that is used before there is an engine."""
    parse = prepare_deepspeed().DeepSpeedConfig
    with explaining_refusals(config, source, parse):
        parse(config)


def start_engine(tunable: TunableModel, settings: EngineSettings, parts: Optimization, mpu: Any, source: str) -> Any:
    """Returns an engine for the model. `source` names the DeepSpeed config in errors."""
    model = tunable.root
    if model in _MODELS_WITH_ENGINE:
        raise AnytuneError("this model already belongs to an agent; build a new one, and load weights with init_from")
    if mpu is None:
        refuse_model_parallelism(parts.config, source)
    deepspeed = prepare_deepspeed()
    deepspeed.utils.groups.mpu = mpu  # it would keep an earlier engine's
    if settings.precision == "fp32":
        model.float()  # DeepSpeed casts down by itself, but not up
    # ZeRO-3 leaves these unpartitioned. It cannot partition weights that are packed into integers.
    parameters = [entry for entry in named_tensors(tunable).values() if entry.is_parameter]
    whole = {entry.tensor for entry in parameters if entry.component.replicated or not entry.tensor.is_floating_point()}
    if settings.zero_stage == 3:
        _mark_lora_leaves(model, whole)

    # DeepSpeed marks an optimizer that is not in use for compiling, which would import all of torch's compiler.
    environment = os.environ.copy()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    try:
        with redirect_stdout(sys.stderr), explaining_refusals(parts.config, source, deepspeed.DeepSpeedConfig):
            engine, *_ = deepspeed.initialize(
                model=_Zero3View(model, whole) if whole and settings.zero_stage == 3 else model,
                model_parameters=parts.groups if parts.optimizer is None else None,
                optimizer=parts.optimizer,
                lr_scheduler=parts.make_scheduler,
                config=parts.config,
                mpu=mpu,
            )
    finally:
        os.environ.clear()
        os.environ.update(environment)
    _MODELS_WITH_ENGINE.add(model)
    if settings.zero_stage == 3:  # DeepSpeed has marked more leaves by now, such as the blocks of experts
        for leaf in deepspeed.utils.get_z3_leaf_modules(model):
            if any(parameter.requires_grad for parameter in leaf.parameters()):
                leaf.register_forward_pre_hook(_require_input_grad, prepend=True)

    masters = zero0_master_weights(engine)
    if masters:  # ZeRO-0 in half precision has already taken a step on zero gradients. Undo it.
        engine.basic_optimizer.state.clear()
        for parameter, master in masters.items():
            master.data.copy_(parameter.data)
    if getattr(engine.lr_scheduler, "warmup_min_ratio", 0):
        engine.lr_scheduler.step(0)  # WarmupCosineLR starts at a learning rate of zero, whatever it is told
    scaler = dynamic_loss_scaler(engine)
    if scaler:
        scaler.raise_error_at_min_scale = False  # max_skipped_steps decides that
    log.info(kernels_line(kernel_notes(tunable) | optimizer_note(engine.basic_optimizer, parts) | _bf16_note(settings)))
    return engine


def _bf16_note(settings: EngineSettings) -> dict[str, str]:
    """On a CPU the default is fp32 whatever the processor, so that a command gives the same weights on all of them."""
    features = torch.cpu.get_capabilities()
    if settings.precision == "fp32" and not has_gpu() and (features.get("amx_bf16") or features.get("avx512_bf16")):
        return {"the processor's bf16 instructions": "try --precision bf16"}
    return {}


def dynamic_loss_scaler(engine: Any) -> Any:
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    return scaler if getattr(scaler, "dynamic", False) else None


def _mark_lora_leaves(model: nn.Module, replicated: Collection[Tensor]) -> None:
    """Makes ZeRO-3 gather DoRA, and LoRA on fused experts, as units, since they read their children's weights."""
    for layer in model.modules():
        is_dora = bool(getattr(layer, "lora_magnitude_vector", None))
        if is_dora and any(parameter in replicated for parameter in layer.parameters()):
            raise AnytuneError("lora_dora with quantize does not work under ZeRO-3; use zero2")
        if is_dora or (hasattr(layer, "lora_A") and hasattr(layer, "parameter_name")):
            prepare_deepspeed().utils.set_z3_leaf_module(layer, True)


def _require_input_grad(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """ZeRO-3 releases a leaf's weights when its input gets a gradient, and too early if that needs none."""
    is_float = bool(inputs) and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point()
    if is_float and torch.is_grad_enabled() and not inputs[0].requires_grad:
        return (inputs[0].detach().requires_grad_(), *inputs[1:])
    return inputs


class _Zero3View(nn.Module):
    """The model without its replicated parameters: all ranks must call together any module that ZeRO-3 can find."""

    def __init__(self, model: nn.Module, hidden: Collection[Tensor]) -> None:
        super().__init__()
        self._call_model = model.__call__
        self._register(model, "model", hidden)

    def _register(self, module: nn.Module, path: str, hidden: Collection[Tensor]) -> None:
        """A module that holds a hidden parameter is hidden too, along with its direct parameters that are frozen."""
        if not any(parameter in hidden for parameter in module.parameters()):
            self.add_module(path, module)
            return
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad or hasattr(parameter, "ds_id"):
                self.register_parameter(f"{path}/{name}", parameter)
        for name, child in module.named_children():
            if any(parameter not in hidden for parameter in child.parameters()):
                self._register(child, f"{path}/{name}", hidden)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_model(*args, **kwargs)


def full_shape(tensor: Tensor) -> torch.Size:
    """Returns the shape before partitioning. Under ZeRO-3, a parameter's `shape` is empty."""
    return getattr(tensor, "ds_shape", tensor.shape)


def read_tensors(engine: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns full copies on the CPU, from the fp32 master weights where there are any. Every rank must call this."""
    masters = zero0_master_weights(engine)
    copies = {}
    for name, tensor in tensors.items():
        master = masters.get(tensor)
        if master is None and engine is not None and tensor.requires_grad:
            master = prepare_deepspeed().utils.safe_get_full_fp32_param(tensor)
        if master is not None and not hasattr(tensor, "ds_id"):
            rounded = master.to(tensor.device, tensor.dtype)
            if not torch.allclose(rounded, tensor, rtol=0.01, atol=1e-6, equal_nan=True):
                raise AnytuneError(
                    f"{name} differs from the optimizer's copy of it, which is the one that trains and is saved; "
                    "change weights only with load_parameters"
                )
        if master is None:
            with _gathered(tensor):
                copies[name] = tensor.detach().to("cpu", copy=True).contiguous()
        else:
            copies[name] = master.detach().to("cpu", copy=True).contiguous()
    return copies


@torch.no_grad()
def write_tensors(engine: Any, ranks: Ranks, tensors: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Sets the tensors and their fp32 master weights, or the next step would undo it. Every rank must call this."""
    masters = zero0_master_weights(engine)
    for name, value in values.items():
        tensor = tensors[name]
        with _gathered(tensor, modifier_rank=0):
            tensor.copy_(value)
        if tensor in masters:
            masters[tensor].copy_(value)
        elif hasattr(tensor, "ds_tensor") and tensor.requires_grad:
            # DeepSpeed's setter of full tensors fails where the size is not a multiple of the ranks.
            shard_size = tensor.ds_tensor.ds_numel
            shards = F.pad(value.flatten(), (0, shard_size * ranks.dp_size - value.numel())).split(shard_size)
            prepare_deepspeed().utils.safe_set_local_fp32_param(tensor, shards[ranks.dp_rank])
        elif engine is not None and tensor.requires_grad:
            prepare_deepspeed().utils.safe_set_full_fp32_param(tensor, value)


def working_copies(engine: Any, tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields a full copy of each tensor as the forward pass uses it. Every rank must take them all."""
    _release_partitioned(engine)
    for name, tensor in tensors.items():
        with _gathered(tensor):
            copy = tensor.detach().clone()
        yield name, copy


@torch.no_grad()
def exchange_tensors(engine: Any, tensors: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    """Swaps the tensors' contents with `values`. The master weights stay, so call it again before the next step."""
    _release_partitioned(engine)
    for name, tensor in tensors.items():
        with _gathered(tensor, modifier_rank=0):
            present = tensor.clone()
            tensor.copy_(values[name])
        values[name].copy_(present)


def _release_partitioned(engine: Any) -> None:
    """After a pass with no backward, ZeRO-3 may still be fetching weights, which then cannot be partitioned."""
    if engine is not None and engine.zero_optimization_partition_weights():
        engine.empty_partition_cache()


def _gathered(tensor: Tensor, modifier_rank: int | None = None) -> AbstractContextManager[Any]:
    if hasattr(tensor, "ds_id"):
        return prepare_deepspeed().zero.GatheredParameters([tensor], modifier_rank=modifier_rank)
    return nullcontext()


def zero0_master_weights(engine: Any) -> dict[Tensor, Tensor]:
    """Returns the fp32 weights of ZeRO-0 in half precision, which DeepSpeed's getters and setters do not reach."""
    if engine is None or engine.zero_optimization():
        return {}
    optimizer = engine.optimizer
    masters: dict[Tensor, Tensor] = {}
    for index, group in enumerate(getattr(optimizer, "fp16_groups", [])):
        if hasattr(optimizer, "fp32_groups"):
            parts = optimizer.fp32_groups[index]
        else:  # a fused optimizer keeps them in one flat tensor
            parts = optimizer.fp32_groups_flat[index].data.split([parameter.numel() for parameter in group])
        masters |= {parameter: part.data.view_as(parameter) for parameter, part in zip(group, parts, strict=True)}
    return masters

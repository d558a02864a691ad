"""LoRA on the language model, through PEFT."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.lora import model as peft_lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from anytune.console import log
from anytune.errors import AnytuneError, first_line
from anytune.models.lm.lora_targets import fused_experts, select_targets
from anytune.models.loading.pretrained import quiet_transformers
from anytune.models.protocol import Component
from anytune.options import Recipe


def find_text_linears(lm: Any) -> dict[str, nn.Module]:
    """Returns the linear layers that text passes through. LoRA could never learn elsewhere, as in a vision tower."""
    linears = {name: module for name, module in lm.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    called: set[nn.Module] = set()

    def note_call(layer: nn.Module, _args: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):  # some routers subclass Linear, and return their choice of experts
            called.add(layer)

    with ExitStack() as hooks, quiet_transformers(), torch.no_grad():
        for module in linears.values():
            hooks.enter_context(module.register_forward_hook(note_call))
        lm(input_ids=torch.arange(8, device=lm.device)[None], use_cache=False)
    return {name: module for name, module in linears.items() if module in called}


def inject_lora(lm: Any, recipe: Recipe, linears: dict[str, nn.Module]) -> Component:
    """Changes `lm` in place, without a wrapper. `linears` are the layers that text passes through."""
    targets = select_targets(lm, recipe, linears)
    # PEFT would shorten a list to suffixes, which could match other layers. In a mixture of experts it does the same
    # to a pattern, and adds experts of its own choice, which only the checkpoints of version 1 rely on.
    target_modules: Any = "|".join(map(re.escape, targets.linears))
    lists_targets = recipe.has_current_lora_targets and bool(fused_experts(lm))
    if lists_targets:
        target_modules = targets.linears
    config = LoraConfig(
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=0.0 if targets.experts else recipe.lora_dropout,
        use_rslora=recipe.lora_rslora,
        use_dora=recipe.lora_dora,
        target_modules=target_modules,
        target_parameters=targets.experts or None,
        fan_in_fan_out=not targets.experts and all(isinstance(linears.get(name), Conv1D) for name in targets.linears),
    )
    bnb_checks = peft_lora.is_bnb_available, peft_lora.is_bnb_4bit_available
    if not recipe.quantize:  # PEFT would import bitsandbytes wherever it is installed, which takes a second
        peft_lora.is_bnb_available = peft_lora.is_bnb_4bit_available = lambda: False
    try:
        inject_adapter_in_model(config, lm)
    except ValueError as error:
        raise AnytuneError(f"cannot add LoRA to {recipe.llm}: {first_line(error)}") from error
    finally:
        peft_lora.is_bnb_available, peft_lora.is_bnb_4bit_available = bnb_checks

    if lists_targets:  # an exported adapter must name the same layers
        config.target_modules = set(targets.linears)
    if not recipe.has_current_lora_targets:  # of a layer's fused experts, its checkpoints hold only the outermost LoRA
        for wrapper in [layer for layer in lm.modules() if isinstance(layer, ParamWrapper)]:
            wrapper.base_layer = wrapper.get_base_layer()
    if targets.experts and recipe.lora_dropout:
        log.warning("lora_dropout has no effect on fused experts, whose LoRA is added to their weights")
        for name in targets.linears:
            lm.get_submodule(name).lora_dropout["default"] = nn.Dropout(recipe.lora_dropout)

    layers = [layer for layer in lm.modules() if isinstance(layer, LoraLayer)]
    modules = [part for layer in layers for part in (layer.lora_A, layer.lora_B, layer.lora_magnitude_vector)]
    settings = recipe.model_dump(include={"lora_r", "lora_alpha", "lora_rslora", "lora_dora"})
    return Component("lora", "lora", modules, identity=settings, starts_neutral=True)


@contextmanager
def lora_disabled(lm: nn.Module) -> Iterator[None]:
    """PEFT's `enable_adapters(False)` would also clear requires_grad, which DeepSpeed reads during a step."""
    layers: list[Any] = [layer for layer in lm.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False

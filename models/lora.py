"""LoRA on the language model, through PEFT."""

from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from anytune.errors import AnytuneError, first_line, suggestion
from anytune.options import Recipe


def add_lora(lm: Any, recipe: Recipe) -> list[nn.Module]:
    """Changes `lm` in place, without a wrapper, and returns the modules that hold the new weights."""
    linears = {name: module for name, module in lm.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    targets = _named(linears, recipe.lora_targets) if recipe.lora_targets else _attention_projections(lm, linears)
    if not targets:
        raise AnytuneError(
            f"{recipe.llm} has no attention projections to put LoRA on; "
            f"choose lora_targets among {', '.join(_short_names(linears))}"
        )
    config = LoraConfig(
        r=recipe.lora_r,
        lora_alpha=recipe.lora_alpha,
        lora_dropout=recipe.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=all(isinstance(linears[name], Conv1D) for name in targets),
    )
    try:
        inject_adapter_in_model(config, lm)
    except ValueError as error:
        raise AnytuneError(f"cannot add LoRA to {recipe.llm}: {first_line(error)}") from error
    return [part for layer in lm.modules() if isinstance(layer, LoraLayer) for part in (layer.lora_A, layer.lora_B)]


def _attention_projections(lm: Any, linears: dict[str, Any]) -> list[str]:
    # Layers are named in many ways, but transformers names every attention class for what it is.
    return [name for name in linears if "attention" in type(lm.get_submodule(name.rpartition(".")[0])).__name__.lower()]


def _named(linears: dict[str, Any], wanted: list[str]) -> list[str]:
    targets = []
    for target in wanted:
        if not (matches := [name for name in linears if f".{name}".endswith(f".{target}")]):
            names = _short_names(linears)
            hint = suggestion(target, names) or f"; it has {', '.join(names)}"
            raise AnytuneError(f"lora_targets: the LM has no linear layer named {target}{hint}")
        targets += matches
    return targets


def _short_names(linears: dict[str, Any]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in linears})

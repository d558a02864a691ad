"""Where a model's layers get their quicker forward passes. Their names, weights and hooks stay as they are."""

from typing import TypeVar

from torch import nn

from anytune.models.fast import gated, lora, norm, products

M = TypeVar("M", bound=nn.Module)
_OF_LAYERS = [products.install, norm.install, gated.install, lora.install]


def speed_up(model: M) -> M:
    for module in model.modules():
        for install in _OF_LAYERS:
            if "forward" not in vars(module):
                install(module)
    return model

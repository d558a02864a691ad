"""Which component each of a model's tensors belongs to, and the name that it is saved under."""

import re
from dataclasses import dataclass

from torch import Tensor, nn

from anytune.models.protocol import Component, TunableModel

OTHER = Component("other", "other", ())
_PEFT_WRAPPING = re.compile(r"(?<![^.])(?:base_model\.model\.|base_layer\.)|(?<=lora_[AB]\.)default\.")


@dataclass(frozen=True)
class Entry:
    tensor: Tensor
    component: Component

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)


def is_sharded(parameter: Tensor) -> bool:
    """Whether tensor-parallel ranks each hold another part of it. These are the marks that DeepSpeed reads."""
    return bool(getattr(parameter, "model_parallel", False) or getattr(parameter, "tensor_model_parallel", False))


def take_inventory(model: TunableModel) -> dict[str, Entry]:
    """Parameters and persistent buffers, a tied one once, by names that do not depend on PEFT's wrapping."""
    paths = {module: f"{path}." for path, module in model.named_modules()}
    roots = [(paths[module], component) for component in model.components() for module in component.modules]
    roots.sort(key=lambda root: -len(root[0]))  # innermost first
    entries, seen = {}, set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in seen:
            seen.add(id(tensor))
            owner = next((component for path, component in roots if name.startswith(path)), OTHER)
            entries[_PEFT_WRAPPING.sub("", name)] = Entry(tensor, owner)
    return entries

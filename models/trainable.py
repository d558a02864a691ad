"""Which of a model's components train."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torch import Tensor, nn

from anytune.errors import AnytuneError, suggestion
from anytune.models.protocol import Component
from anytune.options import STAGES, Recipe


def owned(components: Sequence[Component]) -> dict[str, set[Tensor]]:
    """Each component's parameters, without those of the components inside it."""
    roots = {module: one.name for one in components for module in one.modules}
    parameters: dict[str, set[Tensor]] = {one.name: set() for one in components}

    def collect(module: nn.Module, name: str) -> None:
        parameters[name].update(module.parameters(recurse=False))
        for child in module.children():
            if child not in roots:
                collect(child, name)

    for component in components:
        for module in component.modules:
            collect(module, component.name)
    return parameters


def set_trainable(components: Sequence[Component], recipe: Recipe) -> list[Component]:
    """Returns the components, of which those that now train are no longer replicated."""
    parameters = owned(components)
    known = {name for one in components if parameters[one.name] for name in (one.name, one.kind)}
    for name in (name for name in recipe.trainable if name not in known):
        hint = suggestion(name, known) or f"; there are {', '.join(sorted(known))}"
        raise AnytuneError(f"trainable: the model has no component {name} that could train{hint}")
    wanted: Collection[str] = recipe.trainable or STAGES[recipe.stage].trains
    chosen = {p for one in components if one.name in wanted or one.kind in wanted for p in parameters[one.name]}
    if not all(parameter.is_floating_point() for parameter in chosen):
        raise AnytuneError("weights in 4 bits cannot train; leave out quantize, or train lora in place of lm")
    for parameter in set().union(*parameters.values()):
        parameter.requires_grad_(parameter in chosen)
    return [replace(one, replicated=one.replicated and chosen.isdisjoint(parameters[one.name])) for one in components]

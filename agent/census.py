"""How many parameters each component has, and how many of them train."""

from dataclasses import asdict, dataclass
from typing import Any

from anytune.agent.engine import full_shape
from anytune.agent.inventory import OTHER, Entry, take_inventory
from anytune.models.protocol import TunableModel


@dataclass(frozen=True)
class Count:
    name: str
    total: int
    trainable: int
    percent: float  # of this row's parameters, the share that trains
    bytes: int  # of the whole weights at their present precision, however ZeRO spreads them


@dataclass(frozen=True)
class Census(Count):
    components: list[Count]

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "name"}

    def __str__(self) -> str:
        cells = [("component", "total", "trainable", "%", "size")] + [
            (row.name, f"{row.total:,}", f"{row.trainable:,}", f"{row.percent:.2f}", _size(row.bytes))
            for row in [*self.components, self]
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in cells)


def take_census(model: TunableModel) -> Census:
    parameters = [entry for entry in take_inventory(model).values() if entry.is_parameter]
    rows = [
        _count(component.name, [entry for entry in parameters if entry.component.name == component.name])
        for component in [*(component for component in model.components() if component.modules), OTHER]
    ]
    components = rows if rows[-1].total else rows[:-1]
    return Census(**asdict(_count("all", parameters)), components=components)


def _count(name: str, entries: list[Entry]) -> Count:
    sizes = [(entry.tensor, full_shape(entry.tensor).numel()) for entry in entries]
    total = sum(size for _, size in sizes)
    trainable = sum(size for tensor, size in sizes if tensor.requires_grad)
    size_in_bytes = sum(size * tensor.element_size() for tensor, size in sizes)
    return Count(name, total, trainable, 100 * trainable / total if total else 0.0, size_in_bytes)


def _size(count: int) -> str:
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"

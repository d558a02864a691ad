"""The interface of an objective, and how its sums become means."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch

from anytune.agent.distributed.collectives import Ranks
from anytune.data.sample import Sample
from anytune.models.protocol import Batch, Forward, StepOutput, TunableModel

if TYPE_CHECKING:
    from anytune.agent.objectives.reference import Reference
    from anytune.agent.objectives.teacher import Teacher

Total = tuple[str, str, float, float]
"""The kind, which is "loss" or "metric", the name, the sum and the count."""


class Generated(NamedTuple):
    """A batch that takes the place of a rank's rows."""

    batch: Batch
    sums: "MetricSums"
    """What is known without running it. The counts of loss terms here add to those of the batch."""


class Objective(ABC):
    """Makes the loss terms of a micro-batch. Training and validation both call it.

    Each term is a sum, which the agent divides by that term's count over the whole update on all ranks. So the
    weights do not depend on how an update is split.

    A batch passes through `process`, `generate`, `run_reference` and `__call__`. Every rank makes the last three calls.
    """

    passes = 1
    """The optimizer updates that a step makes from its batch."""
    reference: "Reference | None" = None
    teacher: "Teacher | None" = None
    examples: Sequence[dict[str, Any]] = ()
    """Replies to log."""

    def process(self, model: TunableModel, samples: Sequence[Sample]) -> Batch:
        """Tokenizes the samples. Data workers call it ahead of time."""
        return model.processor(samples)

    def generate(self, rows: Mapping[int, Sample], step: int | None) -> Generated | None:
        """Takes this rank's samples by their position in the update. `step` is None in validation."""
        return None

    def run_reference(self, model: Forward, micro_batches: Sequence[Batch]) -> None:
        """Is called between updates and without gradients, with as many micro-batches on every rank."""
        return

    def counts(self, batch: Batch) -> Mapping[str, int]:
        """Returns each term's count in `batch`. It is needed before the forward pass, and names every term."""
        return batch.counts

    @abstractmethod
    def __call__(self, model: Forward, micro_batch: Batch) -> StepOutput:
        """Must call `model` equally often on every rank, even for an empty micro-batch."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resumed run should not compute again. It must be the same on every rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return

    def restart(self) -> None:
        """Is called when other weights are loaded before the first update, and so become the run's start."""
        if self.reference:
            self.reference.weights = None

    def take_examples(self) -> Sequence[dict[str, Any]]:
        examples, self.examples = self.examples, ()
        return examples


class MetricSums:
    """Keeps sums and counts apart until the end, so that how the samples are split cannot change a mean."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], Any] = defaultdict(float)  # by "loss" or "metric", and name
        self._counts: dict[tuple[str, str], float] = defaultdict(float)

    @classmethod
    def of(cls, output: StepOutput, counts: Mapping[str, int]) -> Self:
        """Returns the sums of one micro-batch, whose loss terms have these `counts`."""
        sums = cls()
        terms = {("loss", name): (total, float(counts[name])) for name, total in output.losses.items()}
        terms |= {("metric", name): pair for name, pair in output.metrics.items()}
        for key, (total, count) in terms.items():
            sums._sums[key] = total.detach().double()
            sums._counts[key] = count
        return sums

    @classmethod
    def of_values(cls, metrics: Mapping[str, Sequence[float]], losses: Mapping[str, tuple[float, int]]) -> Self:
        """Returns the sums of numbers that are on the host. `losses` has each term's sum and count."""
        pairs = {
            name: (torch.tensor(math.fsum(values), dtype=torch.float64), len(values))
            for name, values in metrics.items()
        }
        terms = {name: torch.tensor(total, dtype=torch.float64) for name, (total, _) in losses.items()}
        return cls.of(StepOutput(terms, pairs), {name: count for name, (_, count) in losses.items()})

    def loss_counts(self) -> dict[str, float]:
        return {name: count for (kind, name), count in self._counts.items() if kind == "loss"}

    def include(self, other: "MetricSums") -> None:
        for key, total in other._sums.items():
            self._sums[key] = self._sums[key] + total
            self._counts[key] += other._counts[key]

    def totals(self) -> list[Total]:
        """Returns this rank's sums as numbers. The host waits for the GPU once, however many there are."""
        sums = dict(self._sums)
        on_gpu = {key: total for key, total in sums.items() if not total.is_cpu}
        if on_gpu:
            values = torch.stack([total.reshape(()) for total in on_gpu.values()]).tolist()
            sums.update(zip(on_gpu, values, strict=True))
        return [(kind, name, float(total), float(self._counts[kind, name])) for (kind, name), total in sums.items()]

    def metrics(self, ranks: Ranks) -> dict[str, float]:
        """Returns the means over all ranks."""
        return mean_metrics(ranks.all_gather_object(self.totals()), ranks.tp_size)


def mean_metrics(totals_by_rank: Iterable[list[Total]], tp_size: int) -> dict[str, float]:
    """Returns `loss`, each of its terms if there are several, and the other metrics."""
    sums: dict[tuple[str, str], float] = defaultdict(float)
    counts: dict[tuple[str, str], float] = defaultdict(float)
    for totals in totals_by_rank:
        for kind, name, total, count in totals:  # tensor-parallel peers have seen the same data, so they count once
            sums[kind, name] += total / tp_size
            counts[kind, name] += count / tp_size

    loss, terms, metrics = 0.0, {}, {}
    for (kind, name), total in sorted(sums.items()):
        count = counts[kind, name]
        mean = total / count if count else math.nan  # a term that no sample had is not a term of zero
        if kind == "loss":
            loss += total / max(count, 1)
            terms[f"loss/{name}"] = mean
        else:
            metrics[name] = mean
    if len(terms) == 1:
        terms.clear()
    return {"loss": loss, **terms, **metrics}

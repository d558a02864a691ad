"""Evaluates the loss of many rows, split over the ranks: in total, and for each row."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from anytune.agent.dataloader import BadRows, LoadedBatch, pad_micro_batches, prefetch_batches
from anytune.agent.distributed.random_state import fork_rng
from anytune.agent.distributed.rendezvous import raising_together
from anytune.agent.engine.config import default_micro_batch_tokens
from anytune.agent.inference.predictor import Predictor
from anytune.agent.objectives.base import MetricSums, Objective
from anytune.agent.objectives.supervised import SupervisedLoss, supervised_objective
from anytune.console import progress_bar
from anytune.data.dataset import GlobalBatch
from anytune.data.prefetch import worker_count
from anytune.data.sample import Sample
from anytune.data.sources import Entry
from anytune.errors import AnytuneError
from anytune.models.protocol import Forward, LMOutput
from anytune.options import TrainOptions

DEFAULT_BATCH_SIZE = 16
_ANSWERS_PER_RANK = 256


class RowLoss(NamedTuple):
    total: float
    labels: int

    @property
    def mean(self) -> float:
        return self.total / self.labels


class Measurement(NamedTuple):
    sums: MetricSums
    rows: dict[int, RowLoss]
    """By index, and the same on every rank. Bad rows are missing, as are all rows of a custom model."""
    longest: int
    """The tokens of the longest row, on any rank."""


class _IndexedOrigin(str):
    """An origin that knows its sample's index, since one line of a file can give several samples."""

    sample_index: int


@dataclass(frozen=True)
class LossEvaluator:
    predictor: Predictor
    objective: Objective
    forward: Forward
    batch_size: int
    micro_batch_size: int
    micro_batch_tokens: int
    workers: int
    seed: int

    def __call__(self, entries: Sequence[Entry], description: str, bad_rows: BadRows | None = None) -> Measurement:
        """Bad rows are left out, and reported to `bad_rows` if that is given."""
        model, ranks, objective = self.predictor.model, self.predictor.ranks, self.objective
        sums, longest = MetricSums(), 0
        local: list[tuple[int, float, int]] = []
        with self._loading(entries, description) as batches:
            for batch in batches:
                if bad_rows:
                    bad_rows.share(batch.problems)
                if model.generates_replies:  # a custom model would collate each row again
                    longest = max([longest, *(row.tokens for row in batch.processed.split(1, self.micro_batch_tokens))])
                generated = batch.generated(objective, step=None)
                if generated is not None:
                    batch = generated
                    batch.stage(model, self.micro_batch_size, self.micro_batch_tokens)
                    sums.include(batch.sums)
                micro_batches = pad_micro_batches(batch.micro_batches, batch.processed, ranks)
                objective.run_reference(self.forward, micro_batches)
                for micro_batch in micro_batches:
                    output = objective(self.forward, micro_batch)
                    sums.include(MetricSums.of(output, objective.counts(micro_batch)))
                    for origin, loss in zip(micro_batch.origins, output.by_sample, strict=False):
                        assert isinstance(origin, _IndexedOrigin)
                        local.append((origin.sample_index, *loss))
        gathered = ranks.all_gather_object([local, longest])
        rows = {index: RowLoss(*loss) for losses, _ in gathered for index, *loss in losses}
        return Measurement(sums, rows, max(tokens for _, tokens in gathered))

    def supervised(self) -> "LossEvaluator":
        """Returns the evaluator of the answers' cross-entropy, which alone gives each row's loss."""
        if self.predictor.model.output_type is not LMOutput:
            return self
        return replace(self, objective=SupervisedLoss())

    def run_reference(self, entries: Sequence[Entry]) -> None:
        """Lets the objective compute what it needs of its reference for these rows, and runs nothing else."""
        with self._loading(entries, "running the reference") as batches:
            for batch in batches:
                micro_batches = pad_micro_batches(batch.micro_batches, batch.processed, self.predictor.ranks)
                self.objective.run_reference(self.forward, micro_batches)

    def write_answers(self, entries: Sequence[Entry], bar_delay: float = 2) -> None:
        """Has the objective's teacher answer those of these rows that have no answer."""
        teacher, ranks = self.objective.teacher, self.predictor.ranks
        assert teacher
        size = _ANSWERS_PER_RANK * ranks.dp_size
        with (
            progress_bar(len(entries), "writing the teacher's answers", "row", leave=False, delay=bar_delay) as bar,
            self.predictor.using_model(training=False),
        ):
            for start in range(0, len(entries), size):
                local = ranks.local_slice(entries[start : start + size])
                teacher.write_answers([entry for entry in local if isinstance(entry, Sample)])
                bar.update(min(size, len(entries) - start))

    @contextmanager
    def _loading(self, entries: Sequence[Entry], description: str) -> Iterator[Iterator[LoadedBatch]]:
        """Holds the model in eval mode, and yields this rank's part of each batch."""
        model, ranks = self.predictor.model, self.predictor.ranks
        starts = range(0, max(len(entries), 1), self.batch_size)  # with no entries, an empty batch names the metrics
        updates, limits = self._batches(entries, starts), (self.micro_batch_size, self.micro_batch_tokens)

        def counted() -> Iterator[LoadedBatch]:
            for _ in starts:
                yield raising_together(ranks, batches.__next__)
                bar.update(min(self.batch_size, len(entries) - bar.n))

        with (
            progress_bar(len(entries), description, "row", leave=False, delay=2) as bar,
            self.predictor.using_model(training=False),
            fork_rng(ranks.device, self.seed),
            closing(prefetch_batches(model, self.objective, updates, ranks, self.workers, limits)) as batches,
        ):
            model.noise_seed = self.seed
            yield counted()

    def _batches(self, entries: Sequence[Entry], starts: range) -> Iterator[GlobalBatch]:
        for start in starts:
            batch = list(entries[start : start + self.batch_size])
            for offset, entry in enumerate(batch):
                if isinstance(entry, Sample):
                    origin = _IndexedOrigin(entry.origin)
                    origin.sample_index = start + offset
                    batch[offset] = replace(entry, origin=origin)
            yield GlobalBatch(batch)


def loss_evaluator_for(predictor: Predictor, options: TrainOptions, batch_size: int | None = None) -> LossEvaluator:
    """Returns an evaluator for a model with no engine. `batch_size` is per rank."""
    model, ranks, batch_size = predictor.model, predictor.ranks, batch_size or DEFAULT_BATCH_SIZE
    if not model.accepts_rows:
        raise AnytuneError("to be evaluated on data, the model needs a method collate(rows)")
    return LossEvaluator(
        predictor,
        supervised_objective(model, ranks),
        model.bind(model.root, ranks.device, torch.float32),
        batch_size=batch_size * ranks.dp_size,
        micro_batch_size=batch_size,
        micro_batch_tokens=options.micro_batch_tokens or default_micro_batch_tokens(ranks.device.type == "cuda"),
        workers=worker_count(options.workers),
        seed=options.seed,
    )

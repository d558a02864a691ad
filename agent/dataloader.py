"""Brings a run's rows to the model: prefetches each update's batch, and deals with the rows that prove bad."""

import copy
import ctypes
import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from anytune.agent.distributed.balancing import balance, estimate_tokens, group_of
from anytune.agent.distributed.collectives import Ranks
from anytune.agent.distributed.rendezvous import describe_failure
from anytune.agent.objectives.base import MetricSums, Objective
from anytune.agent.run_plan import RunPlan
from anytune.console import log
from anytune.data.dataset import GlobalBatch
from anytune.data.formats.canonical import to_row
from anytune.data.formats.reader import RowReader
from anytune.data.media.augment import view_of
from anytune.data.prefetch import prefetch_map, worker_count
from anytune.data.problems import REMEDY, Kind, Problem, refuse
from anytune.data.sample import Media, Sample
from anytune.data.sources import Entry
from anytune.errors import AnytuneError, plural
from anytune.models.protocol import Batch, Forward, TunableModel
from anytune.options import TrainOptions

E = TypeVar("E", Sample, Entry)
_MAX_WARNINGS = 20
ALL_ROWS_BAD = "all of its rows are bad"
_DIFFERENT_DATA = "the ranks read different data; every machine must see the same rows and media files"


class BadData(AnytuneError):
    """The data stopped an update before it began, so the model is as the last update left it."""


class LoadedBatch(Sequence[dict[str, Any]]):
    """One rank's part of an update. It reads as a sequence of rows, and carries the tensors made from them."""

    def __init__(self, processed: Batch, samples: Sequence[Sample] = (), problems: Sequence[Problem] = ()) -> None:
        self.processed, self.samples, self.problems = processed, samples, problems
        self.positions: Sequence[int] = range(len(samples))
        """Where each sample is in the whole update."""
        self.sums = MetricSums()
        """What the objective has measured while it generated the batch."""
        self.custom_modalities: tuple[str, ...] = ()
        self.cursor: list[Any] | None = None
        """The position in a stream after this update."""
        self.micro_batches: list[Batch] = []
        """Staged, and as many on every rank once the ranks have compared their parts."""
        self.counts: dict[str, float] = {}
        """Each loss term's count over the whole update, on all ranks."""
        self.has_bad_rows = False
        """Whether any rank skipped a row of this update."""
        self.is_final = False
        """Whether no rank has code that could replace or edit its rows before the update."""
        self.seconds = {"data": 0.0}
        """The time that the update has waited, by phase."""
        self._rows: list[dict[str, Any]] | None = None

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        if self._rows is None:  # made on demand, as media without a path must be read and encoded for it
            self._rows = self._fresh_rows()
        return self._rows[index]

    def stage(self, model: TunableModel, max_samples: int, max_tokens: int) -> None:
        """Splits it into micro-batches, and does the host's part of their forward passes."""
        self.micro_batches = [model.stage(part) for part in self.processed.split(max_samples, max_tokens)]

    def generated(self, objective: Objective, step: int | None) -> "LoadedBatch | None":
        """Returns the batch that the objective makes from these rows, if it makes one. Every rank must call this."""
        made = objective.generate(dict(zip(self.positions, self.samples, strict=True)), step)
        if made is None:
            return None
        batch = LoadedBatch(made.batch, self.samples)
        batch.sums = made.sums
        return batch

    def is_edited(self) -> bool:
        """Returns whether a row was changed in place, so that the tensors are out of date."""
        return self._rows is not None and self._rows != self._fresh_rows()

    def _fresh_rows(self) -> list[dict[str, Any]]:
        return [copy.deepcopy(to_row(sample, self.custom_modalities)) for sample in self.samples]


Process = Callable[[Sequence[Sample]], Batch]


def _process_good_rows(process: Process, entries: dict[int, Entry], retries: int = 2) -> LoadedBatch:
    """Takes entries by their position in the update. Returns the batch of the good ones, with the others' problems."""
    good = {position: entry for position, entry in entries.items() if isinstance(entry, Sample)}
    samples = list(good.values())
    try:
        batch = LoadedBatch(process(samples), samples, [one for one in entries.values() if isinstance(one, Problem)])
    except AnytuneError:
        checked = dict(entries)
        for position, sample in good.items():
            try:
                process([sample])
            except AnytuneError as error:
                checked[position] = Problem.of(sample.origin, error, Kind.UNFIT)
        if checked != entries:
            return _process_good_rows(process, checked, retries)
        if retries:  # every row works alone, so the failure may have been temporary, as a server's can be
            return _process_good_rows(process, entries, retries - 1)
        raise
    batch.positions = list(good)
    return batch


def augmented(entry: E, turn: int, options: TrainOptions) -> E:
    def view(item: Media) -> Media:
        if isinstance(item.source, tuple):  # the frames of a video
            return item
        return replace(item, source=view_of(item.source, item.modality, turn, options.augment, options))

    return entry.with_media(view) if isinstance(entry, Sample) else entry


class BadRows:
    """Stops the run at a bad row, or skips and lists it. Either way, all ranks act together."""

    def __init__(self, skip: bool, ranks: Ranks, write: Callable[[Sequence[Problem]], None]) -> None:
        self._skip, self._ranks, self._write = skip, ranks, write
        self._warnings = 0
        self.origins: set[str] = set()
        """The rows that were skipped, on any rank."""

    def share(self, local: Sequence[Problem]) -> bool:
        """Every rank calls it with the problems that it found. Returns whether any rank found one."""
        problems = [Problem(*problem) for gathered in self._ranks.all_gather_object(local) for problem in gathered]
        self.handle(problems)
        return bool(problems)

    def handle(self, problems: Sequence[Problem]) -> None:
        """Every rank calls it with the same problems."""
        new = list({problem.origin: problem for problem in problems if problem.origin not in self.origins}.values())
        if not self._skip:
            refuse(new, REMEDY)
        if not new:
            return
        self.origins.update(problem.origin for problem in new)
        self._write(new)

        self._warnings += 1
        message = f"skipping {plural(len(new), 'bad row')}{', such as' if len(new) > 1 else ':'} {new[0]}"
        if self._warnings < _MAX_WARNINGS:
            log.warning(message)
        elif self._warnings == _MAX_WARNINGS:
            log.warning(f"{message}; later ones are only listed")


class _Summary(NamedTuple):
    """All that the other ranks must know of a rank's part before the update. It takes one collective."""

    counts: Mapping[str, float]
    micro_batches: int
    problems: Sequence[Problem]
    may_be_edited: bool = True
    digests: Mapping[str, int] = {}  # by name; the ranks that have one must agree on it


_Part = tuple[LoadedBatch, _Summary]


class DataLoader:
    """Every rank makes one, and calls the same methods."""

    def __init__(
        self, model: TunableModel, objective: Objective, plan: RunPlan, ranks: Ranks, bad_rows: BadRows
    ) -> None:
        self._model, self._objective, self._plan, self._ranks, self._bad_rows = model, objective, plan, ranks, bad_rows
        self._workers, self._process = worker_count(plan.options.workers), partial(objective.process, model)

    def batches(
        self, steps_done: int, cursor: list[Any] | None, may_be_edited: bool
    ) -> Generator[LoadedBatch, None, None]:
        """Yields this rank's batch for each remaining update."""
        settings = self._plan.settings
        remaining = max(0, settings.total_steps - steps_done)
        updates = itertools.islice(self._plan.data.updates(settings.batch_size, steps_done, cursor), remaining)
        steps = enumerate(updates, steps_done)
        with closing(prefetch_map(lambda step: self._prefetch(*step, may_be_edited), steps, self._workers)) as parts:
            for _ in range(remaining):
                yield self._load_together(parts.__next__, Exception)

    def load(self, rows: Any, step: int, fit_batch: LoadedBatch | None) -> LoadedBatch:
        """Processes what `train_model` was given, unless it is an unchanged batch from `batches`."""
        if fit_batch is not None and fit_batch.is_final:
            return fit_batch

        def load_part() -> _Part:
            if isinstance(rows, LoadedBatch) and not rows.is_edited():
                return rows, self._summarize(rows)
            return self._stage(self._process_rows(rows, step, in_fit=fit_batch is not None))

        try:
            return self._load_together(load_part, AnytuneError)
        except AnytuneError as error:
            raise BadData(str(error)) from error

    def complete(self, batch: LoadedBatch, forward: Forward, step: int) -> LoadedBatch:
        """Does the objective's work before an update, which needs the model: replies, and the reference's pass."""
        start, seconds = time.perf_counter(), dict(batch.seconds)
        generated = batch.generated(self._objective, step)
        if generated is not None:
            has_bad_rows, batch = batch.has_bad_rows, self._load_together(partial(self._stage, generated), AnytuneError)
            batch.has_bad_rows, seconds["generating"] = has_bad_rows, time.perf_counter() - start
        if self._objective.reference:
            start = time.perf_counter()
            self._objective.run_reference(forward, batch.micro_batches)
            seconds["reference"] = time.perf_counter() - start
        batch.seconds = seconds
        return batch

    def _load_together(self, load_part: Callable[[], _Part], shared_errors: type[Exception]) -> LoadedBatch:
        """Completes this rank's part with what the others have. If any meets one of `shared_errors`, all raise."""
        ranks, start = self._ranks, time.perf_counter()
        try:
            batch, summary = load_part()
        except shared_errors as error:
            ranks.all_gather_object(describe_failure(ranks, error))
            raise
        gathered = ranks.all_gather_object(summary)
        failures = [message for message in gathered if isinstance(message, str)]
        if failures:
            raise AnytuneError(failures[0])

        summaries = [_Summary(*fields) for fields in gathered]
        digests = {pair for summary in summaries for pair in summary.digests.items()}
        if len(digests) > len(dict(digests)):
            raise AnytuneError(_DIFFERENT_DATA)
        problems = [Problem(*problem) for summary in summaries for problem in summary.problems]
        self._bad_rows.handle(problems)

        counts: dict[str, float] = defaultdict(float)
        for summary in summaries:
            for name, count in summary.counts.items():
                counts[name] += count
        batch.counts = {name: count / ranks.tp_size for name, count in counts.items()}
        most = max(summary.micro_batches for summary in summaries)
        batch.micro_batches = _padded(batch.micro_batches, batch.processed, most) if any(counts.values()) else []
        batch.has_bad_rows = bool(problems)
        batch.is_final = not any(summary.may_be_edited for summary in summaries)
        batch.seconds["data"] += time.perf_counter() - start
        return batch

    def _prefetch(self, steps_done: int, update: GlobalBatch, may_be_edited: bool) -> _Part:
        """Runs in a worker, and returns this rank's part of the update."""
        if self._workers:
            use_one_thread()
        entries, digests = self._local_entries(update.entries)
        if self._plan.options.augment > 1:  # a stream has no epochs
            turn = steps_done if self._plan.data.is_streamed else steps_done // self._plan.steps_per_epoch
            entries = {position: augmented(entry, turn, self._plan.options) for position, entry in entries.items()}
        batch, summary = self._stage(_process_good_rows(self._process, entries))
        batch.cursor, batch.custom_modalities = update.cursor, self._plan.options.custom_modalities
        digests["cursor"] = _digest(update.cursor)
        return batch, summary._replace(may_be_edited=may_be_edited, digests=digests)

    def _local_entries(self, entries: Sequence[Entry]) -> tuple[dict[int, Entry], dict[str, int]]:
        """Also returns a digest of how they were chosen. Ranks that differ in it would repeat some and drop others."""
        ranks = self._ranks
        if ranks.dp_size == 1 or self._model.accepts_raw_batches:  # a custom model's work is unknown
            return _dealt(entries, ranks), {}
        group = group_of(ranks.dp_rank, ranks.dp_size)
        shared = [(index, entries[index]) for index in range(len(entries)) if index % ranks.dp_size in group]
        shares = balance([estimate_tokens(entry, self._plan.options) for _, entry in shared], len(group))
        own = dict(shared[index] for index in shares[group.index(ranks.dp_rank)])
        return own, {f"group {group[0]}": _digest(shares)}

    def _stage(self, batch: LoadedBatch) -> _Part:
        batch.stage(self._model, self._plan.settings.micro_batch_size, self._plan.settings.micro_batch_tokens)
        return batch, self._summarize(batch)

    def _summarize(self, batch: LoadedBatch) -> _Summary:
        counts = {name: float(count) for name, count in self._objective.counts(batch.processed).items()}
        for name, count in batch.sums.loss_counts().items():
            counts[name] += count
        return _Summary(counts, len(batch.micro_batches), batch.problems)

    def _process_rows(self, rows: Any, step: int, in_fit: bool) -> LoadedBatch:
        if isinstance(rows, Batch):
            return LoadedBatch(rows)
        if not isinstance(rows, list | tuple | LoadedBatch):
            raise AnytuneError(f"a batch should be a list of rows, not a {type(rows).__name__}")
        name = f"rank {self._ranks.dp_rank}'s batch" if self._ranks.dp_size > 1 else "the batch"
        if self._plan.options.skip_bad_rows:
            name += f" at step {step}"  # a skipped row is listed once for each origin

        reader = RowReader.of(self._plan.options)
        if in_fit:  # the rows that fit hands out are canonical, so the options for the files' columns no longer apply
            reader = replace(reader, columns={}, ignored=frozenset())
        entries: list[Entry] = []
        for number, row in enumerate(rows, 1):
            origin = f"row {number} of {name}"
            try:
                entries += [row] if isinstance(row, Sample) else reader.samples(row, origin)
            except AnytuneError as error:
                entries.append(Problem.of(origin, error, Kind.MALFORMED))
        # The positions are those that the rows would have if one list had been dealt to the ranks in turn.
        positions = itertools.count(self._ranks.dp_rank, self._ranks.dp_size)
        return _process_good_rows(self._process, dict(zip(positions, entries, strict=False)))


def _dealt(entries: Sequence[Entry], ranks: Ranks) -> dict[int, Entry]:
    """Returns this rank's entries by their position."""
    return {index: entries[index] for index in ranks.local_slice(range(len(entries)))}


def check_same_on_all_ranks(value: Any, ranks: Ranks) -> None:
    """Ranks that differ here would each take their slice of a different sample order."""
    if len(set(ranks.all_gather_object(_digest(value)))) > 1:
        raise AnytuneError(_DIFFERENT_DATA)


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def prefetch_batches(
    model: TunableModel,
    objective: Objective,
    updates: Iterable[GlobalBatch],
    ranks: Ranks,
    workers: int,
    limits: tuple[int, int],
) -> Generator[LoadedBatch, None, None]:
    """Yields this rank's slice of each update, staged by `workers` threads within the micro-batch `limits`."""

    def load_slice(update: GlobalBatch) -> LoadedBatch:
        if workers:
            use_one_thread()
        batch = _process_good_rows(partial(objective.process, model), _dealt(update.entries, ranks))
        batch.stage(model, *limits)
        return batch

    return prefetch_map(load_slice, updates, workers)


def use_one_thread() -> None:
    """Limits torch to one thread in the calling data worker. `torch.set_num_threads` would limit every thread.

    A worker that computes in parallel gets its own OpenMP team. With more threads than cores, OpenMP lets the training
    thread's team sleep between matmuls, and waking it costs more than a small matmul does.
    """
    torch.get_num_threads()  # or torch would set this thread's count at its first matmul
    process = ctypes.CDLL(None)
    if hasattr(process, "omp_set_num_threads"):
        process.omp_set_num_threads(1)


def pad_micro_batches(micro_batches: list[Batch], batch: Batch, ranks: Ranks) -> list[Batch]:
    """Appends empty micro-batches until every rank has as many, and at least one. Under ZeRO each is a collective."""
    return _padded(micro_batches, batch, max(ranks.all_gather_object(len(micro_batches))))


def _padded(micro_batches: list[Batch], batch: Batch, length: int) -> list[Batch]:
    return micro_batches + [batch.emptied()] * (max(1, length) - len(micro_batches))


def holds_rows(batch: Any) -> bool:
    if isinstance(batch, LoadedBatch):
        return True
    return isinstance(batch, list | tuple) and all(isinstance(row, Mapping) for row in batch)

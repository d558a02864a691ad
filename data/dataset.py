"""The training or validation data: indexed and scanned, or streamed."""

import base64
import copy
import hashlib
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anytune.data.index import Completed, IndexedRows, IndexMemo, Subset
from anytune.data.memo import cache_folder, repr_digest, source_digest
from anytune.data.prefetch import worker_count
from anytune.data.readers.base import FileShard
from anytune.data.sample import Sample
from anytune.data.sampler import shuffled, updates
from anytune.data.scan import CHECK_BUDGET, DataScan, facts_of
from anytune.data.sources import Entry, check_columns, open_sources
from anytune.data.splits.holdout import choose_held_out
from anytune.data.stream import Stream
from anytune.errors import AnytuneError
from anytune.options import Modality, TrainOptions

_STREAM_HEAD = 512


class GlobalBatch(NamedTuple):
    entries: Sequence[Entry]
    cursor: list[Any] | None = None  # a stream's position after this batch


class Dataset:
    def __init__(
        self,
        options: TrainOptions,
        option: str,
        held_out: "Dataset | None" = None,
        optional_columns: Collection[str] = (),
    ) -> None:
        """`option` is data or val_data. The roles in `optional_columns` may be mapped to a column that no row has."""
        self._options, self.sets = options, open_sources(options, option)
        self.is_streamed = options.streaming and option == "data"
        self.scan: DataScan = DataScan(held_out.scan if held_out else None, remembers=option == "val_data")
        self._ends: list[int] = []
        if self.is_streamed:
            head = list({entry.origin: entry for entry in self._stream().take(_STREAM_HEAD)}.values())
            for entry in head:
                self.scan.add(facts_of(entry))
            self.entries = Subset(head)
        else:
            memo = self._memo(held_out) if option == "data" else None  # val_data is hashed anew, to find duplicates
            corpus = IndexedRows(self.sets, self.scan, worker_count(options.workers), memo)
            self.entries, self._ends = Subset(corpus), corpus.ends
        if option == "data":
            check_columns(self.sets, optional_columns)

    def __bool__(self) -> bool:
        return bool(self.sets)

    @property
    def rows(self) -> int | None:
        return None if self.is_streamed else len(self.entries)

    @property
    def is_large(self) -> bool:
        """Whether decoding and tokenizing all of its rows would hold up step 1."""
        return int(self.scan.check_costs().sum()) > CHECK_BUDGET

    @property
    def weights(self) -> list[float] | None:
        return [one.weight for one in self.sets if one.weight] or None

    @property
    def identity(self) -> dict[str, Any]:
        if not self.is_streamed:
            return self.scan.identity
        shards = (part.shard for one in self.sets for part in one.parts)
        files = [(shard.path.name, shard.size) for shard in shards if isinstance(shard, FileShard)]
        text = hashlib.sha256(f"{files!a} {self.scan.identity['text']}".encode()).hexdigest()
        return {"rows": None, "text": text, "media": None}

    def exclude(self, positions: Iterable[int]) -> None:
        is_kept = ~np.isin(self.entries.positions, list(positions))
        self.entries = self.entries[np.flatnonzero(is_kept)]
        for name, entries in self.by_set():
            if not entries:
                examples = [f"as in {problem}" for problem in islice(self.scan.problems.values(), 1)]
                raise AnytuneError(", ".join([f"every row of {name} is bad", *examples]))

    def complete_with(self, complete: Callable[[Sample], Sample]) -> None:
        """From now on, each indexed row passes through `complete` as it is read. The data's identity stays."""
        self.entries = Subset(Completed(self.entries.source, complete), self.entries.positions)

    def sample_with(self, modality: Modality, count: int) -> Subset:
        """Returns up to `count` rows that have an input of that modality, at random and the same each time."""
        order = self.entries.positions[shuffled(len(self.entries), 0)]
        return Subset(self.entries.source, self.scan.rows_with(f"{modality} in", order)[:count])

    def hold_out(self, fraction: float) -> None:
        """Excludes the rows of this fraction of the media files, which `held_out` then returns."""
        self.exclude(choose_held_out(self.entries, fraction, self._ends))

    def held_out(self) -> "Dataset":
        """Returns the good rows that are excluded, as a dataset to validate on."""
        excluded = np.setdiff1d(np.arange(self.scan.rows), self.entries.positions)
        positions = np.setdiff1d(excluded, list(self.scan.problems))
        rest = copy.copy(self)
        rest.entries, rest._ends = Subset(self.entries.source, positions), [self.scan.rows]
        rest.sets = [replace(self.sets[0], name="val_split", weight=None)]
        return rest

    @property
    def left_out(self) -> str | None:
        """A compressed bit mask of the excluded rows, for `exclude_packed`."""
        if self.is_streamed or len(self.entries) == self.scan.rows:
            return None
        is_out = ~np.isin(np.arange(self.scan.rows), self.entries.positions)
        return base64.b64encode(zlib.compress(np.packbits(is_out).tobytes())).decode()

    def exclude_packed(self, packed: str) -> None:
        bits = np.unpackbits(np.frombuffer(zlib.decompress(base64.b64decode(packed)), np.uint8))
        self.exclude(np.flatnonzero(bits).tolist())

    def updates(self, batch_size: int, done: int, cursor: list[Any] | None) -> Iterator[GlobalBatch]:
        """Yields batches endlessly, starting after `done` updates, or for a stream at `cursor`."""
        if self.is_streamed:
            stream = self._stream(cursor)
            while True:
                yield GlobalBatch(stream.take(batch_size), stream.cursor)
        for indices in self.order(batch_size, done):
            yield GlobalBatch(self.entries[indices])

    def order(self, batch_size: int, done: int) -> Iterator[Any]:
        mix = [(len(rows), one.weight) for one, (_, rows) in zip(self.sets, self.by_set(), strict=False) if one.weight]
        return updates(len(self.entries), batch_size, self._options.seed, done, mix)

    def by_set(self) -> Iterator[tuple[str, Subset]]:
        """Yields the name and the entries of each indexed dataset."""
        bounds = pairwise([0, *np.searchsorted(self.entries.positions, self._ends).tolist()])
        for one, (start, end) in zip(self.sets, bounds, strict=False):
            yield one.name, self.entries[start:end]

    def _memo(self, held_out: "Dataset | None") -> IndexMemo | None:
        """Each way to read the same files has one memo, which is replaced when they change."""
        shards = [[part.shard for part in one.parts] for one in self.sets]
        try:
            stamps = [shard.stamp() for group in shards for shard in group]
            folder = Path.cwd()
        except OSError:
            return None
        if not stamps or None in stamps:
            return None
        names = [[(type(shard).__name__, shard.name, shard.folder) for shard in group] for group in shards]
        name = repr_digest([folder, names, [one.reader.settings for one in self.sets]])
        val = held_out and (held_out.identity, [part.shard.name for one in held_out.sets for part in one.parts])
        key = repr_digest([source_digest("data"), stamps, val or None])
        return IndexMemo(cache_folder(self._options) / "indexes" / f"{name}.zip", key)

    def _stream(self, cursor: list[Any] | None = None) -> Stream:
        return Stream(self.sets, self._options.shuffle_window, self._options.seed, cursor)

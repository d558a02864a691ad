"""Opening the datasets that the options name: their shards, and the `RowReader` of each."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from anytune.console import progress_bar
from anytune.data.formats.objectives.pairs import is_pair
from anytune.data.formats.reader import RowReader
from anytune.data.problems import Kind, Problem
from anytune.data.readers.base import FileShard, Limits, Record, Shard, SpoolError
from anytune.data.readers.discovery import Finder
from anytune.data.readers.lhotse import is_cut, read_cut
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.options import TrainOptions

Entry = Sample | Problem
_RECORDS_PER_ESTIMATE = 64
_ROWS_TRIED = 32


@dataclass(frozen=True)
class Part:
    """A shard, with the reader of its dataset."""

    shard: Shard
    reader: RowReader

    def entries(self, record: Record | Problem) -> Sequence[Entry]:
        if isinstance(record, Problem):
            return [record]
        label, raw = record
        origin = f"{self.shard.name}:{label}"
        try:
            if isinstance(raw, AnytuneError):
                return [Problem.of(origin, raw, Kind.MALFORMED)]
            row, folder = self.shard.parse(raw), self.shard.folder
            if is_cut(row):
                row, folder = read_cut(row, folder)
            return self.reader.samples(row, origin, folder)
        except AnytuneError as error:
            return [Problem.of(origin, error, Kind.MALFORMED)]

    def guarded(self, records: Iterable[Record]) -> Iterator[Record | Problem]:
        """Yields the records, and then a problem if the rest of the shard cannot be read."""
        try:
            yield from records
        except SpoolError:
            raise
        except AnytuneError as error:
            yield Problem(self.shard.name, Kind.DAMAGED, str(error).removeprefix(f"{self.shard.name}: "))

    def __iter__(self) -> Iterator[Entry]:
        for record in self.guarded(self.shard.records()):
            yield from self.entries(record)


@dataclass(frozen=True)
class DataSource:
    name: str
    parts: list[Part]
    reader: RowReader
    weight: float | None


class ReadingProgress:
    """A progress bar for one pass over the shards. Its total is estimated from the bytes that a row has taken."""

    def __init__(self, sets: Sequence[DataSource], description: str) -> None:
        shards = [part.shard for one in sets for part in one.parts]
        self._lengths = {shard: shard.length for shard in shards}  # a file may learn its own as it is read
        self._listed_rows = sum(shard.length or 0 for shard in shards)
        self._bytes = sum(shard.size for shard in shards if isinstance(shard, FileShard) and shard.length is None)
        self._has_total = all(isinstance(shard, FileShard) or shard.length is not None for shard in shards)
        self._done_rows = self._done_bytes = 0  # of the finished files
        self.bar = progress_bar(None, description, "row", leave=False, delay=2)

    def close(self) -> None:
        self.bar.close()

    def counting(self, shard: Shard, records: Iterable[Record]) -> Iterator[Record]:
        count, file = 0, None
        if isinstance(shard, FileShard) and self._lengths[shard] is None:
            file = shard
        for count, record in enumerate(records, 1):
            if count % _RECORDS_PER_ESTIMATE == 1 and self._has_total:
                self.bar.total = max(self._listed_rows + self._rows_in_files(file, count), self.bar.n + 1)
            self.bar.update()
            yield record
        if file:
            self._done_rows += count
            self._done_bytes += file.size

    def _rows_in_files(self, current: FileShard | None, count: int) -> int:
        rows, size = self._done_rows, self._done_bytes
        if current and current.length:
            rows, size = rows + current.length, size + current.size
        elif current:
            rows, size = rows + count, size + current.bytes_read
        return rows * self._bytes // max(size, 1)


def open_sources(options: TrainOptions, option: str) -> list[DataSource]:
    """`option` is data or val_data."""
    given, sets = getattr(options, option), []
    weights = [data.weight for data in given]
    if option == "data" and options.data_weights:
        if any(weights) or len(options.data_weights) != len(given):
            raise AnytuneError(
                f"data has {len(given)} data sets; give each one weight, in data_weights or in its entry"
            )
        weights = options.data_weights
    if any(weights) and (option != "data" or not all(weights)):
        raise AnytuneError("give a weight to every data set of data or to none, and to none of val_data")
    for number, (data, weight) in enumerate(zip(given, weights, strict=True), 1):
        reader = RowReader.of(options, data)
        name = option
        if isinstance(data.data, str):
            name = data.data
        elif len(given) > 1:
            name = f"{option} {number}"
        limits = Limits(options.max_row_bytes, options.max_nesting)
        finder = Finder(limits, reader.columns.values(), options.streaming and option == "data")
        sets.append(DataSource(name, [Part(shard, reader) for shard in finder.shards(data.data, name)], reader, weight))
    return sets


def entries_of(sets: Sequence[DataSource]) -> Iterator[Entry]:
    """Yields every entry in order, without building an index."""
    for one in sets:
        entries = (entry for part in one.parts for entry in part)
        first = next(entries, None)
        if first is None:
            raise AnytuneError(f"{one.name} has no rows")
        yield first
        yield from entries


def unused_columns(sets: Sequence[DataSource]) -> list[str]:
    """A line for the log that lists them, if there are any."""
    unused = sorted({name for one in sets for name in one.reader.unused})
    if not unused:
        return []
    hint = "; --objective dpo reads such rows as preference pairs" if is_pair(unused) else ""
    return [f"columns that are not used: {', '.join(unused)[:300]}{hint}"]


def with_fitting_objective(options: TrainOptions, *objectives: str) -> TrainOptions:
    """Returns the options with the first objective that can read some of the first rows, or else with the first."""
    candidates = [options.model_copy(update={"objective": objective}) for objective in objectives]
    for candidate in candidates:
        with suppress(AnytuneError):  # reading all rows reports it
            first_rows = islice(entries_of(open_sources(candidate, "data")), _ROWS_TRIED)
            if any(isinstance(entry, Sample) for entry in first_rows):
                return candidate
    return candidates[0]


def check_columns(sets: Sequence[DataSource], optional: Collection[str] = ()) -> None:
    """Raises if a mapped column is in no row, unless its role is `optional`. Call it after the rows have been read."""
    mapped = {pair for one in sets for pair in one.reader.columns.items() if pair[0] in one.reader.mapped}
    missing = {pair for one in sets for pair in one.reader.columns.items() if pair[0] not in optional} - mapped
    if missing:
        role, column = min(missing)
        raise AnytuneError(f"columns.{role}: no row has a column named {column!r}")

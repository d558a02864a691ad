"""Random access to rows. Only their locations are kept in memory, and a large index is kept for the next run."""

import io
import json
import os
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, overload
from zipfile import BadZipFile, ZipFile

import numpy as np

from anytune.console import progress_bar
from anytune.data.prefetch import prefetch_map
from anytune.data.problems import Kind, Problem
from anytune.data.readers.base import Spool
from anytune.data.sample import Sample
from anytune.data.scan import CAN_FORK, DataScan, Facts, Positions, facts_by_record, facts_of
from anytune.data.sources import DataSource, Entry, ReadingProgress
from anytune.errors import AnytuneError
from anytune.io.paths import LocalPath

_ROWS_WORTH_REMEMBERING = 5000
_FILES_PER_CHUNK = 8192


class IndexMemo(NamedTuple):
    path: Path
    key: str  # of all that the index depends on, apart from the media files


class IndexedRows:
    """Every row has a position, even a bad one, so that positions do not depend on which media files exist."""

    def __init__(self, sets: Sequence[DataSource], scan: DataScan, workers: int, memo: IndexMemo | None = None) -> None:
        self._sets, self._parts = sets, [part for one in sets for part in one.parts]
        self.ends: list[int] = []  # the position after each dataset
        self._starts: list[int] = []
        self._records, self._variants = array("q"), array("I")
        self._damage: dict[int, Problem] = {}
        if memo and self._restore(memo, scan, workers):
            return
        paths, sizes = self._scan(scan, workers)
        if memo and len(self) >= _ROWS_WORTH_REMEMBERING:
            self._remember(memo, scan, paths, sizes)

    def _scan(self, scan: DataScan, workers: int) -> tuple[bytearray, "array[int]"]:
        """Returns the paths of the media files, each ended by a NUL, and their sizes."""
        self.ends, self._starts, self._damage = [], [], {}
        self._records, self._variants = array("q"), array("I")
        spool, paths, sizes = Spool(), bytearray(), array("q")
        with closing(ReadingProgress(self._sets, "indexing")) as progress:
            for one in self._sets:
                for part in one.parts:
                    records = progress.counting(part.shard, part.shard.index(spool))
                    for path, size in self._add(facts_by_record(part, records, workers), scan):
                        paths += os.fsencode(path) + b"\0"
                        sizes.append(size)
                if len(self) == (self.ends or [0])[-1]:
                    raise AnytuneError(f"{one.name} has no rows")
                self.ends.append(len(self))
        return paths, sizes

    def _add(self, records: Iterator[list[Facts]], scan: DataScan) -> Iterator[tuple[str, int]]:
        """Adds one shard, and yields the path and the size of each media file."""
        self._starts.append(len(self))
        for number, found in enumerate(records):
            for variant, facts in enumerate(found):
                scan.add(facts)
                self._records.append(number)
                self._variants.append(variant)
                yield from facts[-2]
        last = scan.problems.get(len(self) - 1)
        if last and last.kind == Kind.DAMAGED:  # the shard has no record to fetch for it
            self._damage[len(self) - 1] = last

    def _remember(self, memo: IndexMemo, scan: DataScan, paths: bytearray, sizes: "array[int]") -> None:
        if self._damage:  # a read error may pass
            return
        columns = [(sorted(one.reader.mapped), sorted(one.reader.unused)) for one in self._sets]
        summary = {"key": memo.key, "ends": self.ends, "starts": self._starts, "columns": columns, **scan.summary()}
        members = {"records": self._records, "variants": self._variants, "paths": paths, "sizes": sizes}
        members |= {"kinds": scan.row_kinds, "lengths": scan.row_lengths}
        content = io.BytesIO()
        with ZipFile(content, "w") as archive:  # for its checksums
            archive.writestr("summary", json.dumps(summary))
            for name, member in members.items():
                archive.writestr(name, bytes(member))
        with suppress(OSError):
            LocalPath(memo.path).write(content.getvalue())

    def _restore(self, memo: IndexMemo, scan: DataScan, workers: int) -> bool:
        """Takes an earlier run's index, if a new scan would find the same. It leaves `scan` alone if not."""
        try:
            with ZipFile(memo.path) as archive:
                summary = json.loads(archive.read("summary"))
                if summary["key"] != memo.key:
                    return False
                members = {name: archive.read(name) for name in archive.namelist()}
        except (OSError, EOFError, KeyError, ValueError, RuntimeError, BadZipFile):
            return False
        if not _have_sizes(members["paths"].split(b"\0"), array("q", members["sizes"]), workers):
            return False

        spool = Spool()
        with closing(ReadingProgress(self._sets, "opening rows")) as progress:
            for part in self._parts:
                last = deque(part.guarded(progress.counting(part.shard, part.shard.index(spool))), maxlen=1)
                if last and isinstance(last[0], Problem):
                    return False
        self.ends, self._starts = summary["ends"], summary["starts"]
        self._records, self._variants = array("q", members["records"]), array("I", members["variants"])
        # A missing file may have come back.
        with progress_bar(len(summary["problems"]), "checking bad rows", "row", leave=False, delay=2) as bar:
            for position, problem in summary["problems"]:
                if facts_of(self[position])[-1] != Problem(*problem):
                    return False
                bar.update()

        for one, (mapped, unused) in zip(self._sets, summary["columns"], strict=True):
            one.reader.mapped.update(mapped)
            one.reader.unused.update(unused)
        scan.restore(summary, members["kinds"], members["lengths"])
        return True

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, position: int) -> Entry:
        if position in self._damage:
            return self._damage[position]
        part = self._parts[bisect_right(self._starts, position) - 1]
        entries = part.entries(part.shard.fetch(self._records[position]))
        return entries[min(self._variants[position], len(entries) - 1)]  # a bad row gives a single entry


def _have_sizes(paths: list[bytes], sizes: "array[int]", workers: int) -> bool:
    starts = range(0, len(sizes), _FILES_PER_CHUNK)
    chunks = ((paths[start : start + _FILES_PER_CHUNK], sizes[start : start + _FILES_PER_CHUNK]) for start in starts)
    if workers < 2 or len(starts) < 3 or not CAN_FORK:
        workers = 0
    with (
        progress_bar(len(sizes), "finding media", "file", leave=False, delay=2) as bar,
        closing(prefetch_map(_chunk_has_sizes, chunks, workers, processes=True)) as results,
    ):
        for is_same in results:
            if not is_same:
                return False
            bar.update(min(_FILES_PER_CHUNK, len(sizes) - bar.n))
    return True


def _chunk_has_sizes(chunk: tuple[list[bytes], "array[int]"]) -> bool:
    try:
        return all(os.stat(path).st_size == size for path, size in zip(*chunk, strict=False))  # noqa: PTH116
    except OSError:
        return False


class Completed:
    """Rows that a function completes as they are read."""

    def __init__(self, source: "Source", complete: Callable[[Sample], Sample]) -> None:
        self._source, self._complete = source, complete

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, position: int) -> Entry:
        entry = self._source[position]
        return self._complete(entry) if isinstance(entry, Sample) else entry


Source = IndexedRows | Completed | Sequence[Entry]


class Subset(Sequence[Entry]):
    """A selection of entries, each of which is read on access."""

    def __init__(self, source: Source, positions: Positions | None = None) -> None:
        self.source = source
        self.positions = np.arange(len(source)) if positions is None else positions

    def __len__(self) -> int:
        return len(self.positions)

    @overload
    def __getitem__(self, index: int) -> Entry: ...

    @overload
    def __getitem__(self, index: slice | Positions) -> "Subset": ...

    def __getitem__(self, index: int | slice | Positions) -> "Entry | Subset":
        if isinstance(index, int):
            return self.source[int(self.positions[index])]
        return Subset(self.source, self.positions[index])

    @property
    def samples(self) -> "Samples":
        return Samples(self)


class Samples:
    """The entries that are valid samples. It can be iterated repeatedly."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Iterator[Sample]:
        return (entry for entry in self._entries if isinstance(entry, Sample))

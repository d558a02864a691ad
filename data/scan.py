"""One pass over the data, without decoding media: problems, counts, duplicates and the data's fingerprint."""

import hashlib
import json
import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anytune.data.formats.reader import RowReader
from anytune.data.media.files import Clip, Local, measure
from anytune.data.prefetch import prefetch_map
from anytune.data.problems import Kind, Problem
from anytune.data.readers.base import Record
from anytune.data.readers.json_files import JsonLines
from anytune.data.sample import Media, Sample
from anytune.data.sources import Entry, Part
from anytune.errors import AnytuneError

# An entry's origin, text to hash, media to hash, item kinds, length in characters, file identities, the paths
# and sizes of its files on disk, and its problem.
# A plain tuple is pickled between processes several times faster than a class.
Facts = tuple[str, bytes, bytes, tuple[str, ...], int, tuple[Any, ...], list[tuple[str, int]], Problem | None]
Positions = NDArray[np.int64]

CHECK_BUDGET = 5000
"""How much is decoded and tokenized before step 1, in rows of text."""
_ITEM_COST, _VIDEO_COST = 4, 40
_FILE_SIZE = re.compile(rb", \d+\]")

_BYTES_WORTH_PROCESSES = 2**23
_CHUNK_ROWS, _CHUNK_BYTES = 2048, 2**22
CAN_FORK = sys.platform == "linux"


class DataScan:
    """Accumulates the facts of each entry, in order."""

    def __init__(self, held_out: "DataScan | None" = None, remembers: bool = False) -> None:
        """Rows are checked for duplicates in `held_out`, which must be a scan that `remembers` its rows."""
        self.rows = 0
        self.problems: dict[int, Problem] = {}
        self.duplicates: list[tuple[str, str]] = []
        self.kind_numbers: dict[tuple[str, ...], int] = {}  # each list of items, such as ("image in", "image out")
        self.row_kinds = array("i")  # the number of each row's list
        self.row_lengths = array("q")  # in characters, or -1 for a row that cannot be parsed
        self._remembers, self._origins, self._held_out = remembers, dict[int, str](), held_out
        self._hashers = {name: hashlib.sha256() for name in ("text", "media", "names")}
        self._restored_digests: dict[str, str] = {}

    def add(self, facts: Facts) -> None:
        origin, text, media, kinds, length, file_ids, _, problem = facts
        self._hashers["text"].update(text or b"?")
        self._hashers["media"].update(media)
        self._hashers["names"].update(_FILE_SIZE.sub(b"]", media))
        self.row_kinds.append(self.kind_numbers.setdefault(kinds, len(self.kind_numbers)))
        self.row_lengths.append(length if text else -1)
        if problem:
            self.problems[self.rows] = problem
        elif self._remembers:
            self._origins.setdefault(hash((text, file_ids)), origin)
        elif self._held_out and hash((text, file_ids)) in self._held_out._origins:
            self.duplicates.append((origin, self._held_out._origins[hash((text, file_ids))]))
        self.rows += 1

    @property
    def digests(self) -> dict[str, str]:
        """Of the rows' text, of their files' names and sizes, and of the names alone."""
        return self._restored_digests or {name: hasher.hexdigest() for name, hasher in self._hashers.items()}

    @property
    def identity(self) -> dict[str, Any]:
        """The fingerprint, which ignores the files' folders. Checkpoints store it, so it is part of their format."""
        return {"rows": self.rows, "text": self.digests["text"], "media": self.digests["media"]}

    @property
    def kinds(self) -> Counter[tuple[str, ...]]:
        """Counts the parsed rows by their items."""
        return self.kinds_of(np.flatnonzero(np.asarray(self.row_lengths) >= 0))

    @property
    def lengths(self) -> Counter[int]:
        """Counts the parsed rows by their length in characters."""
        return Counter(length for length in self.row_lengths if length >= 0)

    @property
    def item_kinds(self) -> list[str]:
        return sorted({kind for kinds in self.kind_numbers for kind in kinds})

    def kinds_of(self, positions: Positions) -> Counter[tuple[str, ...]]:
        counts = np.bincount(np.asarray(self.row_kinds)[positions], minlength=len(self.kind_numbers)).tolist()
        return +Counter(dict(zip(self.kind_numbers, counts, strict=True)))

    def rows_with(self, kind: str, positions: Positions) -> Positions:
        """Returns those of `positions` whose rows have an item such as "image in"."""
        has_kind = np.array([kind in kinds for kinds in self.kind_numbers], bool)
        return positions[has_kind[np.asarray(self.row_kinds)[positions]]]

    def check_costs(self) -> Positions:
        """Returns roughly how long each row takes to decode and tokenize, in rows of text."""
        costs = []
        for kinds in self.kind_numbers:
            videos = kinds.count("video in")
            costs.append(1 + _VIDEO_COST * videos + _ITEM_COST * (len(kinds) - videos))
        return np.array(costs, np.int64)[np.asarray(self.row_kinds)]

    def summary(self) -> dict[str, Any]:
        """Returns, for JSON, all that was found apart from the two arrays."""
        found = {"problems": list(self.problems.items()), "duplicates": self.duplicates}
        return found | {"kinds": list(self.kind_numbers), "digests": self.digests}

    def restore(self, summary: dict[str, Any], row_kinds: bytes, row_lengths: bytes) -> None:
        """Takes the place of `add`, for the very rows that an earlier scan saw."""
        self.problems = {position: Problem(*problem) for position, problem in summary["problems"]}
        self.duplicates = [(origin, twin) for origin, twin in summary["duplicates"]]
        self.kind_numbers = {tuple(kinds): number for number, kinds in enumerate(summary["kinds"])}
        self.row_kinds, self.row_lengths = array("i", row_kinds), array("q", row_lengths)
        self.rows, self._restored_digests = len(self.row_kinds), summary["digests"]


def facts_of(entry: Entry) -> Facts:
    """The hashed texts are JSON, built by concatenation because `json.dumps` would double the time."""
    if isinstance(entry, Problem):
        return entry.origin, b"", b"", (), 0, (), [], entry
    turns, captions, inputs, outputs, kinds, file_ids, length, problem = [], "", [], "", [], [], 0, None
    on_disk = []
    for message in entry.messages:
        turn = f'["{message.role}"'
        for part in message.parts:
            if isinstance(part, str):
                turn += ", " + _quoted(part)
                length += len(part)
                continue
            turn += f', ["{part.modality}"]'
            try:
                files = [(file.name, *measure(file)) for file in part.files]
            except AnytuneError as error:
                files, problem = [], problem or Problem.of(entry.origin, error, Kind.MISSING)
            for file, (_, size, file_id) in zip(part.files, files, strict=False):
                file_ids.append(file_id)
                whole = file.file if isinstance(file, Clip) else file
                if isinstance(whole, Local):
                    on_disk.append((whole.path, size))
            if isinstance(part, Media):
                kinds.append(f"{part.modality} in")
                inputs += [f"[{_quoted(name)}, {size}]" for name, size, _ in files]
            else:
                kinds.append(f"{part.modality} out")
                captions += json.dumps(part.caption)
                names = [file and file.name for file in (part.file, part.embedding)]
                outputs += json.dumps([*names, sum(size for _, size, _ in files)])
        if message.extras or not message.trains:
            turn += ", " + json.dumps([message.extras, message.trains], sort_keys=True)
        turns.append(turn + "]")
    text = f"[[{', '.join(turns)}], {json.dumps(entry.tools, sort_keys=True) if entry.tools else 'null'}]{captions}"
    if entry.rejected or entry.columns or not entry.has_answer or (inputs and any(item.text for item in entry.media)):
        text += _for_other_objectives(entry)
    media = f"{outputs}[{', '.join(inputs)}]"
    return entry.origin, text.encode(), media.encode(), tuple(kinds), length, tuple(file_ids), on_disk, problem


def _for_other_objectives(sample: Sample) -> str:
    rejected = [[turn.role, turn.text, turn.extras, turn.trains] for turn in sample.rejected]
    facts = rejected, sample.has_answer, [item.text for item in sample.media], sample.columns
    return json.dumps(facts, default=lambda value: type(value).__name__)  # another object's text may hold its address


def facts_by_record(part: Part, records: Iterable[Record], workers: int) -> Iterator[list[Facts]]:
    """A large JSON Lines file is parsed in worker processes, since parsing holds the GIL."""
    shard, guarded = part.shard, part.guarded(records)
    if not (isinstance(shard, JsonLines) and shard.size > _BYTES_WORTH_PROCESSES and workers > 1 and CAN_FORK):
        for record in guarded:
            yield [facts_of(entry) for entry in part.entries(record)]
        return
    unindexed = Part(JsonLines(shard.path, shard.limits), replace(part.reader))  # cheap to pickle
    jobs = ((unindexed, chunk) for chunk in _chunks(guarded))
    for found, reader in prefetch_map(_scan_chunk, jobs, workers, 2 * workers, processes=True):
        part.reader.mapped = part.reader.mapped | reader.mapped  # new sets, since the old ones may be being pickled
        part.reader.unused = part.reader.unused | reader.unused
        yield from found


def _chunks(records: Iterator[Record | Problem]) -> Iterator[list[Record | Problem]]:
    while True:
        chunk, size = [], 0
        for record in islice(records, _CHUNK_ROWS):
            chunk.append(record)
            size += sys.getsizeof(record[1])
            if size > _CHUNK_BYTES:
                break
        if not chunk:
            return
        yield chunk


def _scan_chunk(job: tuple[Part, list[Record | Problem]]) -> tuple[list[list[Facts]], RowReader]:
    part, records = job
    return [[facts_of(entry) for entry in part.entries(record)] for record in records], part.reader

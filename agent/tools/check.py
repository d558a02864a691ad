"""`anytune check`: finds every row that would stop a run, and summarises the rest."""

import math
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

from tqdm import tqdm

from anytune.console import progress_bar
from anytune.data.media.modalities import try_decoding
from anytune.data.prefetch import prefetch_map, worker_count
from anytune.data.problems import Kind, Problem, grouped
from anytune.data.sample import Sample
from anytune.data.scan import DataScan, facts_by_record
from anytune.data.sources import DataSource, ReadingProgress, check_columns, entries_of, open_sources, unused_columns
from anytune.errors import AnytuneError, listing, plural
from anytune.options import MODALITIES, TrainOptions

if TYPE_CHECKING:
    from anytune.models.processing.preview import Preview

_BINS, _BAR_WIDTH = 8, 40


@dataclass
class _Split:
    """What is known about `data` or `val_data`."""

    option: str
    sources: list[DataSource]
    scan: DataScan
    token_lengths: Counter[int] = field(default_factory=Counter)
    warnings: dict[str, list[str]] = field(default_factory=dict)  # the origins of the rows that have each
    example: Sample | None = None  # the first good row with media, or else the first good row


class Check:
    """Reads the data when it is constructed. With `is_quick`, it decodes no media and loads no tokenizer."""

    def __init__(self, options: TrainOptions, is_quick: bool) -> None:
        self._options, self._is_quick = options, is_quick
        val = _Split("val_data", open_sources(options, "val_data"), DataScan(remembers=True))
        train = _Split("data", open_sources(options, "data"), DataScan(val.scan))
        self._preview: Preview | None = None
        if options.llm and not options.is_custom_model and not is_quick:
            from anytune.agent.factory import build_preview  # imports torch, which the other checks do not need

            self._preview = build_preview(options)
        for split in (val, train):
            _scan(split, worker_count(options.workers))
            if not is_quick:  # a second pass, which knows its total
                with progress_bar(split.scan.rows, f"checking {split.option}", "row", leave=False, delay=2) as bar:
                    self._process_all(split, bar, worker_count(options.workers))
        check_columns(train.sources)
        self._splits = [split for split in (train, val) if split.sources]
        self.problems = [problem for split in (train, val) for _, problem in sorted(split.scan.problems.items())]

    def _process_all(self, split: _Split, bar: tqdm, workers: int) -> None:
        for position, sample, result in prefetch_map(self._process, _good_samples(split, bar), workers, 4 * workers):
            if isinstance(result, Problem):
                split.scan.problems[position] = result
                continue
            if result:
                length, warnings = result
                split.token_lengths[length] += 1
                for warning in warnings:
                    split.warnings.setdefault(warning, []).append(sample.origin)
            if split.example is None or (result and sample.items and not split.example.items):
                split.example = sample

    def _process(self, row: tuple[int, Sample]) -> tuple[int, Sample, Problem | tuple[int, list[str]] | None]:
        position, sample = row
        try:
            if self._preview:
                return position, sample, self._preview.measure(sample)
            for item in sample.media:
                if item.modality in MODALITIES:
                    try_decoding(item.modality, item.source, self._options)
        except AnytuneError as error:
            return position, sample, Problem.of(sample.origin, error, Kind.UNFIT)
        return position, sample, None

    def report(self, limit: int) -> str:
        """Lists at most `limit` rows for each kind of problem."""
        sections = [section for split in self._splits for section in _describe(split, limit)]
        example = self._splits[0].example
        if self._preview and example:
            heading = f"{example.origin} as the model sees it, with the supervised tokens in ⟦ ⟧:"
            own, *rejected = (_highlight(self._preview.pieces(one)) for one in example.conversations)
            sections += [f"{heading}\n{own}", *(f"and with its rejected answer:\n{text}" for text in rejected)]
            if not example.has_answer:
                sections.append(f"{example.messages[-1].text} stands for the answer that is generated in training")
        if self._is_quick:
            sections.append("not checked, as --quick is given: decoding, the chat template and max_length")
        elif not self._preview:
            sections.append("not checked, as --llm is not given: the chat template and max_length")
        elif self._preview.guessed:
            modalities = " or ".join(sorted(self._preview.guessed))
            sections.append(f"with no encoder given, each {modalities} was counted as one token")
        sections.append(grouped(self.problems, limit) or "no bad rows")
        return "\n\n".join(sections)


def _scan(split: _Split, workers: int) -> None:
    with closing(ReadingProgress(split.sources, f"reading {split.option}")) as progress:
        for source in split.sources:
            rows_before = split.scan.rows
            for part in source.parts:
                for record in facts_by_record(part, progress.counting(part.shard, part.shard.records()), workers):
                    for facts in record:
                        split.scan.add(facts)
            if split.scan.rows == rows_before:
                raise AnytuneError(f"{source.name} has no rows")


def _good_samples(split: _Split, bar: tqdm) -> Iterator[tuple[int, Sample]]:
    for position, entry in enumerate(entries_of(split.sources)):
        bar.update()
        if isinstance(entry, Sample) and position not in split.scan.problems:
            yield position, entry


def _describe(split: _Split, limit: int) -> Iterator[str]:
    scan, kinds, lines = split.scan, split.scan.kinds, []
    for name in scan.item_kinds:
        rows = sum(count for kind, count in kinds.items() if name in kind)
        items = sum(count * kind.count(name) for kind, count in kinds.items())
        lines.append(f"{name + ':':<11}{plural(rows, 'row')}, {plural(items, 'item')}")
    if kinds[()]:
        lines.append(f"{'text only:':<11}{plural(kinds[()], 'row')}")
    lines += unused_columns(split.sources)
    yield listing(f"{split.option}: {plural(scan.rows, 'row')}, {len(scan.problems):,} of them bad", lines, len(lines))
    if split.token_lengths:
        yield _histogram(split.token_lengths, "tokens")
    elif scan.lengths:
        yield _histogram(scan.lengths, "characters")
    for warning, origins in split.warnings.items():
        yield listing(f"warning: {warning} in {plural(len(origins), 'row')}:", origins, limit)
    if scan.duplicates:
        duplicates = [f"{row} is {val_row}" for row, val_row in scan.duplicates]
        yield listing(f"warning: duplicates shared by data and val_data ({len(duplicates):,}):", duplicates, limit)


def _histogram(lengths: Counter[int], unit: str) -> str:
    shortest, longest = min(lengths), max(lengths)
    # The bins grow geometrically, so that a few long rows do not squeeze the rest into one.
    ratio = ((longest + 1) / max(shortest, 1)) ** (1 / _BINS)
    edges = sorted({shortest, longest + 1, *(math.ceil(max(shortest, 1) * ratio**n) for n in range(1, _BINS))})
    bins = [range(start, end) for start, end in pairwise(edges) if end <= longest + 1]
    counts = [sum(count for length, count in lengths.items() if length in span) for span in bins]
    lines = [f"rows by length in {unit}:"]
    for span, count in zip(bins, counts, strict=True):
        bar = "#" * math.ceil(_BAR_WIDTH * count / max(counts))
        lines.append(f"{span.start:>7,} to {span[-1]:>7,} {count:>9,} {bar}".rstrip())
    return "\n".join(lines)


def _highlight(pieces: list[tuple[str, bool]]) -> str:
    supervised = "\x1b[1;32m⟦{}⟧\x1b[0m" if sys.stdout.isatty() else "⟦{}⟧"
    text = "  "
    for piece, is_supervised in pieces:
        # Control characters in the data must not reach the terminal.
        escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in piece)
        text += supervised.format(escaped) if is_supervised else escaped
    return text.replace("\n", "\n  ")

"""Checks a chat model's rows by processing them as training will, and remembers the rows that passed."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from anytune.data.media.files import Clip, Embedded, File, Local, Member
from anytune.data.memo import file_stamp, repr_digest, source_digest
from anytune.data.prefetch import prefetch_map
from anytune.data.problems import Kind, Problem
from anytune.data.sample import Sample
from anytune.data.scan import facts_of
from anytune.errors import AnytuneError
from anytune.models.features.fingerprint import digest
from anytune.models.processing.processor import Processor
from anytune.models.protocol import RowReport, TunableModel

_MAX_MEMO_BYTES = 2**22


def prepare_rows(
    model: TunableModel, processor: Processor, samples: Sequence[Sample], workers: int, cache_dir: Path | None
) -> Iterator[RowReport]:
    memo = None
    if cache_dir and samples:
        memo = _PassedRows(cache_dir / "checks" / f"{_processing_key(model, processor)}.jsonl")

    def check(sample: Sample) -> RowReport:
        key = _row_key(sample, processor) if memo else None
        if memo and key in memo.reports:
            return memo.reports[key]
        try:
            example, *rejected = processor.examples(sample)
        except AnytuneError as error:
            return RowReport(Problem.of(sample.origin, error, Kind.UNFIT))
        inputs = {span.modality for span in example.media}
        outputs = {span.modality for sequence in example.sequences for span in sequence.outputs}
        truncated = any(one.truncated for one in (example, *rejected))
        report = RowReport(None, truncated, example.warnings, model.skipped_components(inputs, outputs))
        if memo and key:
            memo.new[key] = report
        return report

    yield from prefetch_map(check, samples, workers, 4 * workers)
    if memo:
        memo.save()


class _PassedRows:
    """The reports of good rows, one in each line. Ranks and runs append to the same file, and a torn line is a miss."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.reports: dict[str | None, RowReport] = {}
        self.new: dict[str, RowReport] = {}
        with suppress(OSError):
            for line in path.read_bytes().splitlines():
                with suppress(TypeError, ValueError):
                    key, truncated, warnings, skips = json.loads(line)
                    self.reports[str(key)] = RowReport(None, truncated, tuple(warnings), frozenset(skips))

    def save(self) -> None:
        if not self.new:
            return
        lines = [json.dumps([key, one.truncated, one.warnings, sorted(one.skips)]) for key, one in self.new.items()]
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                if file.tell() > _MAX_MEMO_BYTES:
                    file.truncate(0)
                file.write("\n".join(["", *lines]).encode())


def _processing_key(model: TunableModel, processor: Processor) -> str:
    """Hashes all that decides a row's report, apart from the row."""
    code = source_digest("data"), source_digest("models"), transformers.__version__, type(processor).__name__
    recipe = model.recipe and model.recipe.model_dump(mode="json", fallback=repr)
    identities = {component.name: component.identity for component in model.components()}  # such as the tokenizer's
    text = processor.chat.tokenizer.chat_template, processor.max_length, processor.signal_ids.blocks
    extra_tokens = {modality: count for modality, count in processor.extra_tokens.items() if count}
    # A cache's name covers its encoder's preprocessing.
    inputs = {modality: cache.folder.name for modality, cache in processor.caches.items()}
    outputs = {
        modality: [reader.shapes, reader.denoises, reader.library and reader.library.files]
        for modality, reader in processor.target_readers.items()
    }
    return digest([code, recipe, identities, text, extra_tokens, inputs, outputs])[:32]


def _row_key(sample: Sample, processor: Processor) -> str | None:
    """Returns None for a row whose report could change unnoticed."""
    if any(item.modality not in processor.caches for item in sample.media):
        return None
    stamps = [_stamp(file) for item in sample.items for file in item.files]
    if None in stamps:
        return None
    _, text, media, *_ = facts_of(sample)
    return repr_digest([text, media, stamps])


def _stamp(file: File) -> Any:
    if isinstance(file, Clip):
        return _stamp(file.file)  # the range is part of its name
    if isinstance(file, Embedded):
        return hashlib.sha256(file.content).hexdigest()
    with suppress(OSError, ValueError):
        if isinstance(file, Local):
            return file_stamp(Path(file))
        if isinstance(file, Member):
            return file_stamp(file.archive), file.offset
    return None

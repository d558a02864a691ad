"""Samples to tokens and encoder inputs, by one path for training and for prediction."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from anytune.data.sample import Media, Sample
from anytune.errors import AnytuneError
from anytune.models.batch import IGNORE, Example, MediaSpan, TokenBatch
from anytune.models.cache import FeatureCache
from anytune.models.chat import ChatFormat, Rendering
from anytune.models.encoders.base import Reader
from anytune.models.fingerprint import content_digest
from anytune.models.tokenizing import ChatTokenizer
from anytune.options import Modality


@dataclass
class Processor:
    """Holds no weights, and can be pickled."""

    chat: ChatFormat
    readers: Mapping[Modality, Reader]
    caches: Mapping[Modality, FeatureCache]
    max_length: int
    pack_limit: int | None
    filler_id: int  # stands under each media token until its embedding is replaced

    def __post_init__(self) -> None:
        self._tokenize = ChatTokenizer(self.chat)

    def __call__(self, samples: Sequence[Sample]) -> TokenBatch:
        return TokenBatch(tuple(self.example(sample) for sample in samples), self.pack_limit)

    def example(self, sample: Sample) -> Example:
        """A row to train on. It ends at its last label, so no cut falls inside media, and no token is wasted."""
        with _named_errors(sample):
            ids, labelled, media = self._expand(sample, self.chat.render(sample))
            positions = [position for position in range(1, len(ids)) if labelled[position]]
            if not positions:
                raise AnytuneError("the tokenizer gives no tokens for its answers")
            kept = [position for position in positions if position < self.max_length]
            if not kept:
                raise AnytuneError(
                    f"max_length {self.max_length} leaves it no label, as its first answer starts at token "
                    f"{positions[0] + 1}; raise max_length or shorten the row"
                )
        end = kept[-1]
        targets = [ids[position] if labelled[position] else IGNORE for position in range(1, end + 1)]
        spans = tuple(span for span in media if span.start < end)
        return Example(ids[:end], targets, spans, kept != positions, sample.origin)

    def prompt(self, sample: Sample) -> Example:
        """A conversation to continue. It is never cut."""
        with _named_errors(sample):
            ids, _, media = self._expand(sample, self.chat.render_prompt(sample))
        return Example(ids, [IGNORE] * len(ids), tuple(media))

    def media_span(self, item: Media, start: int) -> MediaSpan:
        if item.modality not in self.readers:
            raise AnytuneError(f"it has {item.modality}, but the model has no encoders.{item.modality}")
        try:
            key = content_digest(item.path)
        except OSError as error:
            raise AnytuneError(f"cannot read {item.path}: {error.strerror}") from error
        features = self.caches[item.modality].get(key) if item.modality in self.caches else None
        content = self.readers[item.modality](item.path) if features is None else features
        return MediaSpan(item.modality, start, content, key)

    def _expand(self, sample: Sample, rendering: Rendering) -> tuple[list[int], list[bool], list[MediaSpan]]:
        ids: list[int] = []
        labelled: list[bool] = []
        spans: list[MediaSpan] = []
        items = iter(sample.media)
        for token in self._tokenize(rendering):
            if token.id is None:
                spans.append(self.media_span(next(items), len(ids)))
            ids += [self.filler_id] * spans[-1].tokens if token.id is None else [token.id]
            labelled += [token.labelled] * (len(ids) - len(labelled))
        return ids, labelled, spans


@contextmanager
def _named_errors(sample: Sample) -> Iterator[None]:
    try:
        yield
    except AnytuneError as error:
        raise AnytuneError(f"{sample.origin}: {error}") from error

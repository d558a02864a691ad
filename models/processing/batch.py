"""Tokenized samples, and batches of them. Nothing is padded or packed until the model stages a micro-batch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple, Self

from PIL.Image import Image
from torch import Tensor

from anytune.data.sample import Media
from anytune.errors import AnytuneError
from anytune.models.encoders.base import Reader
from anytune.models.features.cache import FeatureCache
from anytune.models.features.media_keys import key_of
from anytune.models.loading.seeding import keeping_random_state
from anytune.models.portable.encoding import RawInput
from anytune.models.processing.upload import Upload
from anytune.options import Modality

IGNORE = -100
Encode = Callable[[Sequence[RawInput]], list[Tensor]]


@dataclass(frozen=True)
class SignalIds:
    """The ids of the signal tokens. They follow the vocabulary: each block's first token, then the rest of each."""

    vocabulary: int
    blocks: Mapping[Modality, tuple[int, ...]]

    @classmethod
    def after(cls, lm: Any, lengths: Mapping[Modality, int]) -> "SignalIds":
        vocabulary = lm.get_input_embeddings().num_embeddings
        if lengths and getattr(lm.get_output_embeddings(), "out_features", None) != vocabulary:
            raise AnytuneError(f"{type(lm).__name__} has no linear head as wide as its vocabulary, so it cannot signal")
        blocks = {}
        next_id = vocabulary + len(lengths)
        for index, (modality, length) in enumerate(lengths.items()):
            blocks[modality] = (vocabulary + index, *range(next_id, next_id + length - 1))
            next_id += length - 1
        return cls(vocabulary, blocks)

    @property
    def end(self) -> int:
        return self.vocabulary + sum(map(len, self.blocks.values()))


@dataclass(frozen=True)
class MediaSpan:
    """The placeholder tokens of one media item, with its cached features or else the encoder's input."""

    modality: Modality
    start: int
    content: Tensor | RawInput
    key: str  # a digest of the file
    extra_tokens: int = field(default=0, kw_only=True)  # that a readout adds

    @property
    def tokens(self) -> int:
        rows = self.content.tokens if isinstance(self.content, RawInput) else len(self.content)
        return rows + self.extra_tokens

    def store(self, features: Tensor, cache: FeatureCache) -> None:
        cache.put(self.key, features)


def media_span(item: Media, start: int, reader: Reader, cache: FeatureCache | None) -> MediaSpan:
    """Decodes the item only if its features are not cached."""
    key = key_of(item)
    features = cache.get(key) if cache else None
    return MediaSpan(item.modality, start, reader(item.source) if features is None else features, key)


def encode_spans(spans: Sequence[MediaSpan], encode: Encode, cache: FeatureCache | None = None) -> list[Tensor]:
    """Returns each span's features. Files that are not in the cache are encoded, each of them once, and cached."""
    inputs, features = uncached_inputs(spans), {}
    if cache:  # a span is made some steps ahead, and one of those may have encoded the same file
        features = {key: cache.get(key) for key in inputs}
    missing = [key for key in inputs if features.get(key) is None]
    # Some towers draw random numbers even in eval mode, and dropout must not depend on what was cached.
    with keeping_random_state(enabled=bool(cache and missing)):
        encoded = dict(zip(missing, encode([inputs[key] for key in missing]), strict=True))
    for span in spans:
        if cache and span.key in encoded:
            span.store(encoded[span.key], cache)
    found: dict[str, Any] = features | encoded
    return [found[span.key] if isinstance(span.content, RawInput) else span.content for span in spans]


def uncached_inputs(spans: Sequence[MediaSpan]) -> dict[str, RawInput]:
    return {span.key: span.content for span in spans if isinstance(span.content, RawInput)}


@dataclass(frozen=True)
class OutputSpan:
    """A block of signal tokens, and the target of its output head."""

    modality: Modality
    start: int
    target: Tensor | str | None  # a conditioning, or the caption that gives one
    image: Image | None  # for the denoising loss


@dataclass(frozen=True)
class Example:
    ids: list[int]
    targets: list[int]  # the token that should follow each position, or IGNORE
    media: tuple[MediaSpan, ...] = ()
    truncated: bool = False  # max_length dropped some labels
    origin: str = ""
    outputs: tuple[OutputSpan, ...] = ()
    full_length: int = 0  # up to its last label, before truncation
    more_sequences: tuple["Example", ...] = ()  # for earlier answers, where the chat template rewrites them later
    warnings: tuple[str, ...] = ()
    group: int | None = None  # neighbours with the same number answer the same prompt, and count as one sample
    payload: Any = field(default=None, compare=False)  # whatever an objective needs to know about it

    @property
    def sequences(self) -> tuple["Example", ...]:
        """In the order of the conversation."""
        return (*reversed(self.more_sequences), self)


def spans_of(examples: Sequence[Example], modality: Modality) -> list[MediaSpan]:
    return [span for example in examples for span in example.media if span.modality == modality]


def groups_of(examples: Sequence[Example]) -> list[list[Example]]:
    groups: list[list[Example]] = []
    for example in examples:
        if groups and example.group is not None and example.group == groups[-1][0].group:
            groups[-1].append(example)
        else:
            groups.append([example])
    return groups


def shared_prompt(group: Sequence[Example]) -> int:
    """Returns the length of the prefix that a group can compute once. It has no label, and cuts no media item."""
    if len(group) < 2:
        return 0
    first = group[0]
    length = len(list(takewhile(IGNORE.__eq__, first.targets)))
    for other in group[1:]:
        if other.ids[:length] != first.ids[:length] or other.targets[:length] != first.targets[:length]:
            pairs = zip(first.ids[:length], other.ids, other.targets, strict=False)
            length = len(list(takewhile(lambda pair: pair[0] == pair[1] and pair[2] == IGNORE, pairs)))
    return min([length, *(span.start for span in first.media if span.start + span.tokens > length)])


def saved_by_sharing(examples: Sequence[Example]) -> int:
    """Returns how many fewer tokens the examples have if each group's prompt counts once."""
    return sum(shared_prompt(group) * (len(group) - 1) for group in groups_of(examples))


class _Unit(NamedTuple):
    """Examples that go in one micro-batch."""

    examples: Sequence[Example]
    lengths: list[int]  # of their sequences
    saved: int


@dataclass(frozen=True)
class TokenBatch:
    examples: tuple[Example, ...]
    pack_limit: int | None  # the most tokens in one packed row, or None for a model that needs padding
    output_terms: tuple[str, ...] = ()  # the names of the output heads' loss terms
    upload: Upload | None = field(default=None, compare=False)  # set by the model's `stage`
    shares_prompts: bool = False  # whether the model computes a group's prompt once
    splits_groups: bool = False  # whether a group that is too long for one micro-batch may go in several

    @property
    def sequences(self) -> list[Example]:
        return [sequence for example in self.examples for sequence in example.sequences]

    @property
    def counts(self) -> dict[str, int]:
        counts = {"lm": sum(target != IGNORE for example in self.sequences for target in example.targets)}
        counts |= dict.fromkeys(self.output_terms, 0)
        spans = [span for example in self.sequences for span in example.outputs]
        counts |= Counter(f"align.{span.modality}" for span in spans if span.target is not None)
        counts |= Counter(f"denoise.{span.modality}" for span in spans if span.image is not None)
        return counts

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.sequences)

    @property
    def origins(self) -> list[str]:
        return [group[0].origin for group in groups_of(self.examples)]

    def split(self, max_samples: int, max_tokens: int) -> list[Self]:
        """Splits into micro-batches by first-fit decreasing. A sample over `max_tokens` gets one to itself."""
        max_tokens = min(max_tokens, self.pack_limit or max_tokens)
        units = [unit for group in groups_of(self.examples) for unit in self._units(group, max_tokens)]
        parts: list[list[_Unit]] = []
        for unit in sorted(units, key=lambda unit: unit.saved - sum(len(example.ids) for example in unit.examples)):
            for part in parts:
                if len(part) < max_samples and self._computed_tokens([*part, unit]) <= max_tokens:
                    part.append(unit)
                    break
            else:
                parts.append([unit])
        members = [tuple(example for unit in part for example in unit.examples) for part in parts]
        return [replace(self, examples=examples, upload=None) for examples in members]

    def _units(self, group: list[Example], max_tokens: int) -> list[_Unit]:
        shared = shared_prompt(group) if self.shares_prompts else 0

        def unit_of(examples: list[Example]) -> _Unit:
            lengths = [len(sequence.ids) for example in examples for sequence in example.sequences]
            return _Unit(examples, lengths, shared * (len(examples) - 1))

        if not self.splits_groups:
            return [unit_of(group)]
        pieces = [group[:1]]
        for example in group[1:]:
            if self._computed_tokens([unit_of([*pieces[-1], example])]) <= max_tokens:
                pieces[-1].append(example)
            else:
                pieces.append([example])
        return [unit_of(piece) for piece in pieces]

    def _computed_tokens(self, units: Sequence[_Unit]) -> int:
        lengths = [length for unit in units for length in unit.lengths]
        if self.pack_limit:
            return sum(lengths) - sum(unit.saved for unit in units)
        return len(lengths) * max(lengths)

    def emptied(self) -> Self:
        return replace(self, examples=(), upload=None)

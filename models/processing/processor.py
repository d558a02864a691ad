"""Turns samples into token ids and encoder inputs, in the same way for training and for prediction."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anytune.data.library import Library
from anytune.data.media.files import File, reading
from anytune.data.media.image import ENCODER_PIXELS, load_image
from anytune.data.problems import BadRow, Kind
from anytune.data.sample import Media, Message, Output, Sample
from anytune.errors import AnytuneError
from anytune.models.decoders.base import Shapes, sizes_of
from anytune.models.encoders.base import Reader
from anytune.models.features.cache import FeatureCache
from anytune.models.processing.batch import IGNORE, Example, MediaSpan, OutputSpan, SignalIds, TokenBatch, media_span
from anytune.models.processing.labels import ChatTokenizer
from anytune.models.processing.rendering import render_for_training, render_prompt
from anytune.models.processing.sentinels import ANY_SENTINEL, Rendering
from anytune.models.processing.template import ChatFormat
from anytune.options import Modality

_CHARACTERS_PER_TOKEN = 16  # four times the usual, and only a first guess
_SHORTEST_CUT = 128  # characters, which leaves a tag or a tool's name whole
_FEW_ANSWERS = 8
_SAME_ANSWERS = "the chosen and the rejected answer are the same, so the pair teaches nothing"
_SEVERAL_SEQUENCES = "the chat template rewrites earlier turns, so answers train in separate sequences"

Expansion = tuple[list[int], list[bool], list[MediaSpan], list[tuple[Output, int]]]
"""The token ids, their assistant mask, the input media, and each output item with the index of its first token."""
Loaded = dict[Media, Any]
"""The spans of the items that have been decoded for a row."""


@dataclass(frozen=True)
class TargetReader:
    """Reads the training target of a media item in an answer, without the decoder's weights."""

    shapes: Shapes
    library: Library | None
    denoises: bool
    max_pixels: int

    def __call__(self, item: Output, start: int) -> OutputSpan:
        target: Tensor | str | None = item.caption
        if item.embedding:
            target = self._load_embedding(item.embedding)
        elif target is None and item.file and self.library:
            target = self.library.caption_of(item.file)
        image = None
        if self.denoises and item.file:
            image = load_image(item.file, max_pixels=self.max_pixels, needed_pixels=ENCODER_PIXELS)
        if target is None and image is None:
            problem = f"the {item.modality} in its answer should have a caption or an embedding"
            if self.library:
                problem += ", or be in the library"
            elif item.modality == "image":
                problem += ", or denoise_weight"
            raise AnytuneError(problem)
        return OutputSpan(item.modality, start, target, image)

    def _load_embedding(self, path: File) -> Tensor:
        with reading(path, ".npy file of numbers") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        flat = [sum(sizes_of(self.shapes))]
        expected = next(iter(self.shapes.values())) if len(self.shapes) == 1 else flat
        if [n for n in array.shape if n > 1] not in ([n for n in shape if n > 1] for shape in (expected, flat)):
            raise AnytuneError(f"{path} has the shape {list(array.shape)}, and the decoder takes {expected}")
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise AnytuneError(f"{path} should hold finite floating-point numbers")
        return torch.from_numpy(array.astype(np.float32)).flatten()


@dataclass
class Processor:
    """Collates samples into a `TokenBatch`. It holds no weights, and can be pickled."""

    chat: ChatFormat
    readers: Mapping[Modality, Reader]
    caches: dict[Modality, FeatureCache]
    max_length: int
    pack_limit: int | None
    pad_id: int  # also the placeholder for each media token, whose embedding is replaced later
    signal_ids: SignalIds
    target_readers: Mapping[Modality, TargetReader]

    def __post_init__(self) -> None:
        self._tokenize = ChatTokenizer(self.chat)
        self.relabelled: dict[int, int] = {}
        """Tokens whose label is another token. As inputs they stay."""
        self.extra_tokens: dict[Modality, int] = {}
        """The positions that a readout adds to each item."""
        self.marker_ids: dict[Modality, tuple[list[int], list[int]]] = {}
        """The tokens before and after each item."""

    def __call__(self, samples: Sequence[Sample]) -> TokenBatch:
        terms = [f"align.{modality}" for modality in self.target_readers]
        terms += [f"denoise.{modality}" for modality, reader in self.target_readers.items() if reader.denoises]
        return TokenBatch(tuple(self.example(sample) for sample in samples), self.pack_limit, tuple(terms))

    def examples(self, sample: Sample) -> list[Example]:
        """Tokenizes a row, and also its rejected answer if it has one. Its media is decoded once."""
        loaded: Loaded = {}
        own, *rejected = (self.example(conversation, loaded) for conversation in sample.conversations)
        if rejected and (own.ids, own.targets) == (rejected[0].ids, rejected[0].targets):
            own = replace(own, warnings=(*own.warnings, _SAME_ANSWERS))
        return [own, *rejected]

    def example(self, sample: Sample, loaded: Loaded | None = None) -> Example:
        """Tokenizes a row for training. Text far beyond max_length is not even read."""
        characters, loaded = _CHARACTERS_PER_TOKEN * self.max_length, {} if loaded is None else loaded
        with named_errors(sample):
            while True:
                text_head = _head(sample, characters)
                head = self._within_reach(text_head)
                renderings = render_for_training(self.chat, head)
                sequences = [(part, self.expand(part, text, loaded), text) for part, text in renderings]
                # Where the text was cut, its tokens may differ from those of the whole row.
                if head is sample or head is not text_head or len(sequences[0][1][0]) > 2 * self.max_length:
                    break
                characters *= 4

            examples = [self._truncate(expansion, sample.origin) for _, expansion, _ in sequences]
            kept = [example for example in examples if example]
            if not kept:
                start = min(labelled.index(True) for _, (_, labelled, _, _), _ in sequences) + 1
                cause = f"its first answer starts {'at' if head is sample else 'after'} token {start}"
                problem = f"max_length {self.max_length} leaves it no label"
                raise BadRow(f"{problem}, as {cause}; raise max_length or shorten the row", Kind.UNLABELLED)

        warnings = [_SEVERAL_SEQUENCES] if len(kept) > 1 else []
        rendering = sequences[0][2]
        typed = self.chat.special_token.match(rendering.text, min(rendering.typed, default=len(rendering.text)))
        if typed:
            warnings.append(f"without --parse_control_tokens true, the special token {typed[0]} is spelt out as text")
        truncated = head is not sample or len(kept) < len(examples) or any(example.truncated for example in kept)
        return replace(kept[0], truncated=truncated, more_sequences=tuple(kept[1:]), warnings=tuple(warnings))

    def _within_reach(self, sample: Sample) -> Sample:
        """Ends a conversation at the first answer that starts beyond max_length, as each answer costs a rendering."""
        answers = [n for n, message in enumerate(sample.messages) if message.role == "assistant" and message.trains]

        def is_beyond(index: int) -> bool:
            turns = self.chat.turns(replace(sample, messages=sample.messages[:index]))
            prompt = ANY_SENTINEL.sub("", self.chat.prompt_text(turns, sample.tools))
            return len(self.chat.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)) > self.max_length

        if len(answers) <= _FEW_ANSWERS or not is_beyond(answers[-2]):
            return sample
        last = answers[bisect_left(answers, True, hi=len(answers) - 2, key=is_beyond)]
        return replace(sample, messages=sample.messages[: last + 1])

    def _truncate(self, expansion: Expansion, origin: str) -> Example | None:
        """Ends a sequence at its last label within max_length, so that no media is cut and no token is wasted."""
        ids, labelled, media, blocks = expansion
        positions = [position for position in range(1, len(ids)) if labelled[position]]
        if not positions:
            raise AnytuneError("the tokenizer gives no tokens for its answers")
        if positions[0] >= self.max_length:
            return None
        end = max(position for position in positions if position < self.max_length)
        outputs = tuple(self.target_readers[item.modality](item, start) for item, start in blocks if start < end)
        targets = [ids[position] if labelled[position] else IGNORE for position in range(1, end + 1)]
        if self.relabelled:
            targets = [self.relabelled.get(target, target) for target in targets]
        spans = tuple(span for span in media if span.start < end)
        return Example(ids[:end], targets, spans, end < positions[-1], origin, outputs, full_length=positions[-1] + 1)

    def prompt(self, sample: Sample, use_cache: bool = False) -> Example:
        """Tokenizes a conversation for generation. It is never truncated. `use_cache` concerns native models only."""
        with named_errors(sample):
            ids, _, media, _ = self.expand(sample, render_prompt(self.chat, sample), {})
        return Example(ids, [IGNORE] * len(ids), tuple(media))

    def surely_exceeds(self, sample: Sample, limit: int) -> bool:
        """Whether a conversation has far more than `limit` tokens. It tokenizes only the start of a huge one."""
        text, characters = "".join(message.text for message in sample.messages), _CHARACTERS_PER_TOKEN * limit
        if len(text) <= characters:
            return False
        return len(self.chat.tokenizer.encode(text[:characters], verbose=False)) > limit + 16

    def media_span(self, item: Media, start: int) -> MediaSpan:
        if item.modality not in self.readers:
            raise AnytuneError(f"it has {item.modality}, but the model has no encoders.{item.modality}")
        span = media_span(item, start, self.readers[item.modality], self.caches.get(item.modality))
        return replace(span, extra_tokens=self.extra_tokens.get(item.modality, 0))

    def expand(self, sample: Sample, rendering: Rendering, loaded: Loaded) -> Expansion:
        """Tokenizes, and expands each media item into its placeholder tokens or its block of signal tokens."""
        ids: list[int] = []
        labelled: list[bool] = []
        spans: list[MediaSpan] = []
        blocks: list[tuple[Output, int]] = []
        items = ((part, turn.trains) for turn in sample.messages for part in turn.parts if not isinstance(part, str))
        for token in self._tokenize(rendering):
            if token.id is not None:
                ids.append(token.id)
                labelled.append(token.labelled)
                continue
            item, trains = next(items)
            if isinstance(item, Media):
                before, after = self.marker_ids.get(item.modality, ([], []))
                if item not in loaded:
                    loaded[item] = self.media_span(item, 0)
                spans.append(replace(loaded[item], start=len(ids) + len(before)))
                ids += [*before, *[self.pad_id] * spans[-1].tokens, *after]
            elif item.modality in self.signal_ids.blocks:
                if trains:
                    blocks.append((item, len(ids)))
                ids += self.signal_ids.blocks[item.modality]
                labelled.append(trains)  # only the first token, as generation forces the rest
            else:
                problem = f"it answers with {item.modality}, but the model has no decoders.{item.modality}"
                raise AnytuneError(f"{problem}, which needs stage 2 or 3")
            labelled += [False] * (len(ids) - len(labelled))
        return ids, labelled, spans, blocks


def _head(sample: Sample, characters: int) -> Sample:
    """Returns the sample itself, or its first `characters` of text, up to an answer that trains."""
    messages: list[Message] = []
    remaining, is_cut = characters, False
    for message in sample.messages:
        parts: list[str | Media | Output] = []
        extras = message.extras
        if extras and "reasoning_content" in extras:
            reasoning = extras["reasoning_content"]
            extras = extras | {"reasoning_content": reasoning[: max(remaining, 1)]}
            remaining -= len(reasoning)
        for part in message.parts:
            if isinstance(part, str):
                parts.append(_cut_text(part, max(remaining, _SHORTEST_CUT)))
                remaining -= len(part)
            else:
                parts.append(part)
        if extras and "tool_calls" in extras:
            extras = extras | {"tool_calls": _cut_json(extras["tool_calls"], max(remaining, _SHORTEST_CUT))}
            remaining -= len(str(extras["tool_calls"]))
        remaining -= _CHARACTERS_PER_TOKEN  # the template adds at least one token
        messages.append(replace(message, parts=tuple(parts), extras=extras))
        is_cut = is_cut or messages[-1] != message
        if remaining < 0 and message.role == "assistant" and message.trains:
            break
    if not is_cut and len(messages) == len(sample.messages):
        return sample
    return replace(sample, messages=tuple(messages))


def _cut_text(text: str, characters: int) -> str:
    """Keeps the tag that ends the reasoning, without which the reasoning would be taken for the answer."""
    tag = text.find("</think>")
    if tag < 0 or tag + _SHORTEST_CUT <= characters:
        return text[:characters]
    if tag <= characters:
        return text[: tag + _SHORTEST_CUT]
    return text[:characters] + text[tag - 1 : tag + _SHORTEST_CUT]


def _cut_json(value: Any, characters: int) -> Any:
    """Cuts each string and each list. All keys stay, as a template may write them in any order."""
    if isinstance(value, dict):
        return {key: _cut_json(item, characters) for key, item in value.items()}
    if isinstance(value, list):
        kept, size = [], 0
        for item in value:
            kept.append(_cut_json(item, characters))
            size += len(str(kept[-1])) + 1
            if size > characters:
                break
        return kept
    return value[:characters] if isinstance(value, str) else value


@contextmanager
def named_errors(sample: Sample) -> Iterator[None]:
    try:
        yield
    except AnytuneError as error:
        raise AnytuneError(f"{sample.origin}: {error}") from error

"""Turns samples into the tokens that a native model's processor would give, one media item at a time."""

import copy
import re
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from anytune.data.sample import Media, Sample
from anytune.errors import AnytuneError
from anytune.models.features.media_keys import key_of
from anytune.models.hf.items import ItemReader, NativeSpan, subprocessor
from anytune.models.processing.batch import IGNORE, Example, MediaSpan
from anytune.models.processing.processor import Expansion, Loaded, Processor, named_errors
from anytune.models.processing.rendering import render_prompt
from anytune.models.processing.sentinels import MEDIA, TYPED, Rendering
from anytune.models.processing.template import ChatFormat, Turn
from anytune.options import MODALITIES, Modality

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class NativeChat(ChatFormat):
    """A processor's chat template, which takes a message as a list of parts and writes its own media placeholders."""

    def __init__(self, processor: Any, parse_control_tokens: bool, arguments: Mapping[str, Any]) -> None:
        self._processor, self.arguments = processor, dict(arguments)
        self.tokenizer = copy.deepcopy(processor.tokenizer)  # workers use the processor's while this one is saved
        self.tokenizer.chat_template = processor.chat_template
        self.placeholders: dict[Modality, str] = {}
        # Some templates write their one placeholder for a part of any type, so supported modalities claim it first.
        for modality in sorted(MODALITIES, key=lambda modality: subprocessor(processor, modality) is None):
            token = self._find_placeholder(modality)
            if token and token not in self.placeholders.values():
                self.placeholders[modality] = token
        super().__init__(self.tokenizer, parse_control_tokens, self.placeholders.values(), arguments)

        turns = [{"role": "user", "content": "Hi"}]
        ids = self._template(turns, tokenize=True, return_dict=True, return_tensors="pt", **self.arguments)["input_ids"]
        ids = ids[0].tolist()
        text_ids = self.tokenizer.encode(self.apply(turns, None, False), add_special_tokens=False)
        # What the tokenizer puts before the template's text, such as a BOS token.
        self.leading_ids: list[int] = ids[: -len(text_ids)] if ids[-len(text_ids) :] == text_ids else []

    def _find_placeholder(self, modality: Modality) -> str | None:
        try:
            plain = self.apply([{"role": "user", "content": "Hi"}], None, False)
            marked = self.apply([{"role": "user", "content": f"{self._stand_in(modality)}Hi"}], None, False)
        except AnytuneError:
            return None
        declared = str(getattr(self._processor, f"{modality}_token", ""))
        if declared and marked.count(declared) > plain.count(declared):
            return declared
        if not subprocessor(self._processor, modality):
            return None
        # Where the template writes another token than the declared one, the processor looks for that.
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        new = [token for token in added if marked.count(token) > plain.count(token)]
        return min(new, key=marked.find, default=None)

    def enclosed(self, modality: Modality) -> str:
        """Returns the placeholder with the pair of tokens that the template puts around it, if it has one."""
        placeholder = self.placeholders[modality]
        text = self.apply([{"role": "user", "content": f"Hi{self._stand_in(modality)}Hi"}], None, False)
        before, _, after = text.partition(placeholder)
        added = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]
        opening = max(filter(before.endswith, added), key=len, default="")
        closing = max(filter(after.startswith, added), key=len, default="")
        if opening and closing:
            return opening + placeholder + closing
        return placeholder

    def _stand_in(self, modality: str) -> str:
        return f"{MEDIA}{modality}{MEDIA}"

    def keeps_media(self, sample: Sample, text: str) -> bool:
        modalities = [item.modality for item in sample.media]
        return all(
            len(re.findall(f"(?<!{TYPED}){re.escape(token)}", text)) == modalities.count(modality)
            for modality, token in self.placeholders.items()
        )

    def _template(self, messages: list[Turn], **settings: Any) -> Any:
        converted = []
        for message in messages:
            pieces = enumerate(message["content"].split(MEDIA))  # every second one is a modality
            parts = [{"type": piece} if n % 2 else {"type": "text", "text": piece} for n, piece in pieces if piece]
            converted.append({**message, "content": parts or [{"type": "text", "text": ""}]})
        return self._processor.apply_chat_template(converted, **settings)


@dataclass
class NativeProcessor(Processor):
    chat: NativeChat
    readers: dict[Modality, ItemReader]
    unusable: Mapping[Modality, str] = field(default_factory=dict)  # why a modality that the model knows is refused

    def example(self, sample: Sample, loaded: Loaded | None = None) -> Example:
        self._check_modalities(sample)
        return super().example(sample, loaded)

    def prompt(self, sample: Sample, use_cache: bool = False) -> Example:
        """The model's own `generate` runs its towers, and cannot take the features that `use_cache` gives."""
        self._check_modalities(sample)
        with named_errors(sample):
            ids, _, media, _ = self.expand(sample, render_prompt(self.chat, sample), {}, use_cache)
        return Example(ids, [IGNORE] * len(ids), tuple(media))

    def expand(self, sample: Sample, rendering: Rendering, loaded: Loaded, use_cache: bool = True) -> Expansion:
        for item in sample.media:
            if item not in loaded:
                loaded[item] = self._span(item, use_cache)
        by_placeholder = {}
        for modality, reader in self.readers.items():
            by_placeholder[reader.placeholder] = [loaded[item] for item in sample.media if item.modality == modality]
        pattern = "|".join(map(re.escape, by_placeholder)) or "(?!)"
        matches = [match for match in re.finditer(pattern, rendering.text) if match.start() not in rendering.typed]
        ordered = [by_placeholder[match[0]].pop(0) for match in matches]
        texts = [span.encoding.before + MEDIA + span.encoding.after for span in ordered]

        ids, labelled = list(self.chat.leading_ids), [False] * len(self.chat.leading_ids)
        spans: list[MediaSpan] = []
        for token in self._tokenize(_substitute(rendering, matches, texts)):
            if token.id is None:
                span = ordered[len(spans)]
                spans.append(replace(span, start=len(ids)))
                ids += span.encoding.ids
            else:
                ids.append(token.id)
            labelled += [token.labelled] * (len(ids) - len(labelled))
        return ids, labelled, spans, []

    def _check_modalities(self, sample: Sample) -> None:
        output = next(iter(sample.outputs), None)
        if output:
            raise AnytuneError(f"{sample.origin}: it answers with {output.modality}, which only a composed model can")
        modality = min({item.modality for item in sample.media} - self.readers.keys(), default=None)
        if modality:
            reason = self.unusable.get(modality, "the model takes none")
            raise AnytuneError(f"{sample.origin}: it has {modality}, but {reason}")

    def _span(self, item: Media, use_cache: bool) -> NativeSpan:
        key = key_of(item)
        if use_cache and item.modality in self.caches:
            span = NativeSpan.load(item.modality, key, self.caches[item.modality])
            if span:
                return span
        content = self.readers[item.modality](item.source)
        return NativeSpan(item.modality, 0, content, key, content.encoding)


def _substitute(rendering: Rendering, matches: list[re.Match[str]], replacements: list[str]) -> Rendering:
    """Replaces each match, and shifts the rendering's character offsets to fit."""
    text, copied, shifts = "", 0, [0]
    for match, replacement in zip(matches, replacements, strict=True):
        text += rendering.text[copied : match.start()] + replacement
        copied = match.end()
        shifts.append(len(text) - copied)

    def shift(offset: int) -> int:
        return offset + shifts[bisect_right(matches, offset, key=lambda match: match.end())]

    answers = [(shift(start), shift(end)) for start, end in rendering.answers]
    return Rendering(text + rendering.text[copied:], answers, set(map(shift, rendering.typed)))

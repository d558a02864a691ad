"""Rows with a column for the answer: Alpaca, ms-swift's queries, TRL's completions, FunASR, caption pairs, tables."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from anytune.data.formats import columns
from anytune.data.formats.columns import ANSWERS, CAPTIONS, PROMPTS, Fields, ambiguity, choose, take, take_media
from anytune.data.formats.conversations import has_media, role_of, text_of, with_content, with_inline_media
from anytune.data.formats.items import is_bytes, modality_of_item, read_caption
from anytune.data.formats.markers import Slot, split_markers
from anytune.data.formats.messages import with_details
from anytune.data.formats.values import TextFile, as_items, as_text, is_blank, parse_if_json
from anytune.data.media.modalities import modality_of
from anytune.data.problems import BadRow, Kind
from anytune.errors import AnytuneError, closest
from anytune.options import MODALITIES, Modality, TrainOptions

MediaItems = dict[Modality, list[Any]]
NO_ANSWER = object()
"""The answer of a question that is allowed to have none."""
_PROMPT_OF_ANSWER = {"output": "instruction", "response": "query", "completion": "prompt"}
_NOT_TEXT = ("index", "idx", "split", "width", "height", "duration", "url", "embedding", "unnamed:_0")
_TASKS = ("task", "taskname", "task_name", "target_lang", "target_language", "tgt_lang")
_SPEECH_WORDS = frozenset((*columns.TRANSCRIPTS, "transcripts", "txt", "words", "target"))
_PLAIN_TASKS = ("asr", "transcribe", "transcription", "caption", "captioning")


class Pairing(NamedTuple):
    """How a caption pair (media and a caption, with no question) becomes a conversation: directions and prompts."""

    direction: str = "to_text"
    to_text: str = "{media} Describe this."
    to_media: str = "{caption}"
    speech: str = "{media} Transcribe this."  # in place of to_text, for audio and its transcript
    distill: str = "{media}"

    @classmethod
    def of(cls, options: TrainOptions) -> "Pairing":
        prompts = {str(name): prompt for name, prompt in options.pair_prompts.items()}
        for name, slot in (
            ("to_text", "{media}"),
            ("speech", "{media}"),
            ("distill", "{media}"),
            ("to_media", "{caption}"),
        ):
            if name in prompts and prompts[name].count(slot) != 1:
                raise AnytuneError(f"pair_prompts.{name} should hold {slot} once (got {prompts[name]!r})")
        if "to_text" in prompts:
            prompts.setdefault("speech", prompts["to_text"])
        if options.objective == "distill":
            return cls("distill", **prompts)
        return cls(options.pair_direction or ("to_media" if options.stage == 2 else "to_text"), **prompts)

    def exchanges(self, media: Sequence[Slot], caption: str, embedding: Any) -> Iterator[tuple[list[Any], list[Any]]]:
        """Yields the parts of a question and of its answer, for each direction."""
        if self.direction != "to_media":
            before, after = self.to_text.replace("{modality}", media[0].modality).split("{media}")
            yield [before, *media, after], [caption]
        if self.direction != "to_text":
            request = self.to_media.replace("{modality}", media[0].modality).replace("{caption}", caption)
            targets = {"caption": caption, "embedding": embedding}
            outputs = [Slot(slot.modality, {"path": slot.item, **targets}) for slot in media]
            yield [request], outputs

    def for_teacher(self, media: Sequence[Slot], caption: str) -> dict[str, Any]:
        """Returns a question whose item has the caption for its text."""
        if len(media) > 1:
            raise AnytuneError('it has one text for several files; give each its own, as {"path": ..., "text": ...}')
        before, after = self.distill.replace("{modality}", media[0].modality).split("{media}")
        item = with_details(media[0].item, {"text": caption})
        return {"role": "user", "content": [before, Slot(media[0].modality, item), after]}


def convert_instruction(fields: Fields, pairing: Pairing, max_nesting: int, mapped: str | None) -> list[dict[str, Any]]:
    """Returns canonical rows. `mapped` is the column that the user gave as --columns.answer."""
    keys = list(fields)
    name = choose(fields, ANSWERS, "answer") or choose(fields, CAPTIONS, "answer")
    answer = fields.pop(name or "", None)
    paired = _PROMPT_OF_ANSWER.get(name or "")
    prompt = fields.pop(paired) if paired in fields else take(fields, PROMPTS, "prompt")
    more, system = take(fields, columns.INPUTS, "input"), take(fields, columns.SYSTEMS, "system")
    history = parse_if_json(fields.pop("history", None), max_nesting)
    if name in CAPTIONS and not is_blank(prompt) and any("answer" in other for other in fields):
        raise ambiguity([*(other for other in fields if "answer" in other), name], "answer")
    if name == "target" and "source" in fields and not modality_of_item(fields["source"]):
        if "source_len" in fields:
            fields["audio"] = fields.pop("source")
        else:
            more = fields.pop("source")
    # A row with a question must use the standard media columns, so that a misspelt one is reported.
    media = take_media(fields, max_nesting) or _infer_media(fields, is_strict=prompt is not None)
    column = mapped if mapped and name == "answer" else name
    if column is None:
        column = _infer_answer_column(fields, keys, is_pair=bool(media) and prompt is None)
        answer = fields.pop(column)

    opening = []
    if not is_blank(system):
        opening.append({"role": "system", "content": [system]})
    if is_blank(prompt) and is_blank(more) and is_blank(history):
        if name in ANSWERS:
            _check_no_question(keys, fields, is_mapped=bool(mapped))
            for other in columns.TRANSCRIPTS:  # with no question, nothing says which of the two is asked for
                if isinstance(fields.get(other), str) and fields[other].strip() not in ("", str(answer).strip()):
                    raise ambiguity([str(name), other], "answer")
        if not opening:
            _check_no_task(fields)
        is_transcript = media.keys() == {"audio"} and (name not in CAPTIONS or name in columns.TRANSCRIPTS)
        if media.keys() == {"audio"} and (isinstance(answer, TextFile) or _holds_speech(column)):
            pairing = pairing._replace(to_text=pairing.speech)
        return [{"messages": [*opening, *turns]} for turns in _pairs(fields, media, answer, pairing, is_transcript)]

    earlier = as_items(history)
    if not _is_turns(history):
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in earlier):
            raise AnytuneError('"history" should be a list of [question, answer] pairs')
        earlier = [turn for asked, replied in earlier for turn in _question(asked, None) + _answer(replied)]
    turns = [*opening, *earlier, *_question(prompt, more), *_answer(answer)]
    if "reasoning_content" in fields and not _is_turns(answer) and "</think>" not in str(answer):
        turns[-1]["reasoning_content"] = fields.pop("reasoning_content")
    return [{"messages": _with_markers(turns, media), **{f"{m}s": items for m, items in media.items()}}]


def has_media_column(fields: Fields) -> bool:
    filled = {name: value for name, value in fields.items() if not is_blank(value)}
    return not columns.MEDIA_NAMES.isdisjoint(filled) or bool(_infer_media(filled, is_strict=True))


def _holds_speech(column: str) -> bool:
    words = set(re.findall(r"[a-z]+", column.lower()))
    return not words.isdisjoint(_SPEECH_WORDS) and words.isdisjoint(("caption", "description", "label"))


def _check_no_question(keys: list[str], fields: Fields, is_mapped: bool) -> None:
    """The default prompt must not replace a question that the row was meant to have."""
    if not set(keys).isdisjoint(PROMPTS):
        raise AnytuneError("the question is empty")
    for name, value in fields.items():
        if not is_mapped and isinstance(value, str) and (" " in value.strip() or closest(name, PROMPTS)):
            raise AnytuneError(
                f"{name!r:.80} may be the question; give --columns.prompt {name}, or --ignore_columns {name}"
            )


def _check_no_task(fields: Fields) -> None:
    """The default prompt is the same for every row, so the model could not tell one task from another."""
    for name in _TASKS:
        if is_blank(fields.get(name)):
            continue
        source = fields.get(name.replace("target", "source").replace("tgt", "src")) if "lang" in name else None
        if str(fields[name]).lower() not in (*_PLAIN_TASKS, str(source).lower()):
            raise AnytuneError(
                f"the key {name!r} says what to do, and would be lost; "
                f"give --columns.prompt {name}, or --ignore_columns {name}"
            )


def _infer_media(fields: Fields, is_strict: bool) -> MediaItems:
    candidates: dict[Modality, list[str]] = defaultdict(list)
    for name, value in fields.items():
        modality = modality_of_item(value)
        if not modality and is_bytes(value):
            modality = modality_of(f"a.{name}")  # a column named after a suffix, such as jpg
        if modality and not (is_strict and closest(name, [f"{modality}s"], 0.65)):
            candidates[modality].append(name)
    unknown = [name for name, value in fields.items() if is_bytes(value) or (name == "file_name" and value)]
    if unknown and not candidates:
        raise AnytuneError(
            f"nothing says what kind of media {unknown[0]!r} is; say so, as in --columns.image {unknown[0]}"
        )
    media = {}
    for modality, names in candidates.items():
        local = [name for name in names if "://" not in str(fields[name])[:10]]
        names = [name for name in names if name == "file_name"] or local or names
        if len(names) > 1:
            raise ambiguity(names, modality)
        media[modality] = as_items(fields.pop(names[0]))
    return media


def _infer_answer_column(fields: Fields, keys: list[str], is_pair: bool) -> str:
    if is_pair and "txt" in fields:  # as WeNet and WebDataset name it
        return "txt"
    for name in fields:
        meant = closest(name, (*columns.CONVERSATIONS, *ANSWERS, *CAPTIONS), 0.8)
        if meant:
            raise AnytuneError(f"unknown key {name!r:.80}; did you mean {meant!r}?")
    texts = [name for name in fields if is_pair and name not in _NOT_TEXT and not name.endswith(("_id", "__"))]
    if len(texts) > 1:
        raise ambiguity(sorted(texts, key=lambda name: -len(str(fields[name]))), "answer")
    if not texts:
        raise AnytuneError(
            f"it has no messages and no answer, only {', '.join(keys)[:200] or 'nothing'}; "
            "name one with --columns.messages or --columns.answer"
        )
    return texts[0]


def _pairs(
    fields: Fields, media: MediaItems, captions: Any, pairing: Pairing, is_transcript: bool
) -> list[list[dict[str, Any]]]:
    slots = [Slot(modality, item) for modality, items in media.items() for item in items]
    if not slots:
        raise AnytuneError(
            "it has an answer, but neither a question nor media; name the column with "
            f"--columns.prompt or one of --columns.{', .'.join(MODALITIES)}"
        )
    embedding = fields.pop("embedding", None)
    if pairing.direction == "distill":
        return [[pairing.for_teacher(slots, read_caption(caption))] for caption in as_items(captions) or [None]]
    if is_transcript and isinstance(captions, str) and not captions.strip() and pairing.direction != "to_media":
        question, _ = next(pairing.exchanges(slots, "", embedding))
        return [[{"role": "user", "content": question}, {"role": "assistant", "content": ""}]]
    return [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for caption in as_items(captions) or [None]
        for question, answer in pairing.exchanges(slots, read_caption(caption), embedding)
    ]


def _is_turns(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(map(role_of, value))


def _question(prompt: Any, more: Any) -> list[Any]:
    if _is_turns(prompt):  # as in TRL, the loss covers only the completion
        return [{**turn, "loss": False} for turn in prompt]
    text = "\n".join(filter(None, [as_text(prompt, "the question"), as_text(more, "the input")]))
    return [with_inline_media({"role": "user", "content": text})]


def _answer(answer: Any) -> list[Any]:
    if answer is NO_ANSWER:
        return []
    if _is_turns(answer):
        return list(answer)
    if isinstance(answer, list | tuple):
        raise AnytuneError(
            "the answer is a list; give each row one answer, or name another column with --columns.answer. "
            "To teach the list as it is spelt, give it as a string in JSON Lines"
        )
    text = as_text(answer, "the answer")
    if not text.strip():
        raise BadRow("the answer is empty", Kind.EMPTY)
    return [{"role": "assistant", "content": [text]}]


def _with_markers(turns: list[Any], media: MediaItems) -> list[Any]:
    """Puts the media that has no marker at the start of the first question."""
    placed = {part.modality for turn in turns for part in split_markers(text_of(turn)) if isinstance(part, Slot)}
    questions = [index for index, turn in enumerate(turns) if role_of(turn) == "user"]
    slots = [Slot(modality) for modality, items in media.items() if modality not in placed for _ in items]
    if not slots or not questions or any(has_media(turns[index]) for index in questions):
        return turns
    first = turns[questions[0]]
    content = split_markers(text_of(first)) or as_items(first.get("content"))
    turns[questions[0]] = with_content(first, [*slots, " ", *content])
    return turns

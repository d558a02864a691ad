"""What a row says that its sample does not. That is allowed, unless it changes what the sample means."""

import os
import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from anytune.data.formats.columns import ANSWERS, CHOSEN, Fields
from anytune.data.formats.items import is_bytes, modality_of_item
from anytune.data.formats.ranges import SELECTING_KEYS, timed_files
from anytune.data.formats.values import as_items, is_blank, plain_name
from anytune.data.media.files import Clip, File, Local, local_path
from anytune.data.media.modalities import modality_of
from anytune.data.sample import Message, Sample
from anytune.errors import AnytuneError, closest
from anytune.options import MODALITIES

_OPTIONAL = (*(name for m in MODALITIES for name in (m, f"{m}s")), "tools", "system", "history", "input", "question")
_VERDICTS = ("label", "kto_tag", "is_correct", "desirable")
_FALSE = ("false", "0", "0.0", "-1", "-1.0")
_CHOICES = re.compile(
    r"choices|options|objects|candidates|endings|(answer|multiple|multi)_(choices|options)"
    r"|(option|choice|opt|op|ending|sol|ans|distractor)_?[a-e0-9]|answer_?[a-e0]"
)
_CHOICE_WORD = re.compile(r"(\w+_)?(choice|option|candidate)s?(_?(list|text|answer)s?)?")
_FIRST_CHOICES = (("a", "b"), ("a0", "a1"))
_CONTEXTS = ("passage", "paragraph", "article", "story", "hint")
_MATERIALS = ("context", "instruction")
_WRITTEN_MATERIALS = ("text", "document", "table")  # beside media, these are what it says or shows
_IDENTIFIER = re.compile(r"[\w./:#-]*", re.ASCII)
_NUMBERED_MEDIA = re.compile(r"(image|img|audio|wav|video)(_path|_file|_url)?_?(\d+|[ab])(_path|_file|_url)?")
_OTHER_SUFFIXES = (".txt", ".lab", ".srt", ".vtt", ".npy", ".npz", ".pt", ".pcm", ".raw", ".amr", ".pdf", ".dcm")
_MAX_PATH = 1024


def check_spelling(unused: Fields, columns: Iterable[Any]) -> None:
    """`columns` names all of the row's columns."""
    for name, value in unused.items():
        meant = _near_miss(name)
        if not meant or is_blank(value):
            continue
        if {meant, meant.removesuffix("s"), f"{meant}s"}.isdisjoint(set(map(plain_name, columns)) - {name}):
            hint, modality = f"--ignore_columns {name} leaves it out", modality_of_item(value)
            if modality:
                hint = f"--columns.{modality} {name} reads it as that, and {hint}"
            raise AnytuneError(f"unknown key {name!r:.80}; did you mean {meant!r}? ({hint})")


def check_unused(unused: Fields, sample: Sample, root: Path, mapped: Collection[str]) -> None:
    """Media paths are relative to `root`. For the modalities in `mapped`, the user has chosen among the columns."""
    for name, value in unused.items():
        if is_blank(value):
            continue
        cause = _lost_meaning(name, value, unused, sample)
        if cause:
            raise AnytuneError(f"the key {name!r} {cause}; fix the rows, or give --ignore_columns {name}")
        modality = modality_of_item(value)
        if not (modality or is_bytes(value)):
            continue
        if not sample.items:
            remedy = f"give --columns.{modality or 'image'} {name}"
        elif modality not in mapped and _is_more_media(name, value, sample, root):
            remedy = f"list all the files in '{modality or 'image'}s'"
        else:
            continue
        raise AnytuneError(
            f"the key {name!r:.80} holds media that would not be used; {remedy}, or --ignore_columns {name}"
        )


def _lost_meaning(name: str, value: Any, unused: Fields, sample: Sample) -> str | None:
    if sample.has_answer and _is_bad_verdict(name, value):
        return f"is {str(value).lower()}, so the answer should not be learnt"
    if name in SELECTING_KEYS and sample.items:
        return "selects a time range, but the row has no audio or video file"
    is_channel_number = name == "channel" and str(value).isdigit() and len(str(value)) < 3
    if name == "channel_selector" or (is_channel_number and "audio" in dict(timed_files(sample))):
        return "selects a channel, but all channels are mixed"
    if name in CHOSEN + ANSWERS and sample.messages[-1].role != "assistant":
        return "holds an answer that is not among the messages, and would be lost"
    if name == "reasoning_content" and not any(map(_has_reasoning, sample.messages)):
        return "belongs in the answer's message, and would be lost"
    is_needed = name in _CONTEXTS or _is_choice(name, value, unused)
    if (is_needed and not _is_asked(value, sample)) or _is_lost_material(name, value, sample):
        return "belongs in the conversation's text, and would be lost"
    return None


def _is_bad_verdict(name: str, value: Any) -> bool:
    if name == "correct":  # a number here is the index of a choice
        return str(value).strip().lower() == "false"
    return name in _VERDICTS and str(value).strip().lower() in _FALSE


def _has_reasoning(message: Message) -> bool:
    return "reasoning_content" in (message.extras or {}) or "</think>" in message.text


def _is_choice(name: str, value: Any, unused: Fields) -> bool:
    if _CHOICES.fullmatch(name) or any(name in pair and set(pair) <= unused.keys() for pair in _FIRST_CHOICES):
        return True
    return bool(_CHOICE_WORD.fullmatch(name)) and len(as_items(value)) > 1


def _is_lost_material(name: str, value: Any, sample: Sample) -> bool:
    """Whether it is a text that the question is about, and not an ID, or a copy of the row as Alpaca's `text` is."""
    kind = name.removesuffix("s")
    if kind not in _MATERIALS and (kind not in _WRITTEN_MATERIALS or sample.items):
        return False
    said = [_single_spaced(message.text) for message in sample.messages]
    questions = [message.text.strip().partition("\n")[0] for message in sample.messages if message.role == "user"]
    for text in map(_single_spaced, _texts(value)):
        is_copy = any(_single_spaced(question) in text for question in questions if question)
        if not (is_copy or _IDENTIFIER.fullmatch(text) or any(text in one for one in said)):
            return True
    return False


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _texts(value: Any) -> list[str]:
    """The texts in a value, without their labels, as in {"A": "red"} or {"text": ["red"], "label": ["A"]}."""
    if isinstance(value, dict):
        return _texts(value.get("text", list(value.values())))
    items = as_items(value)
    if items and items[0] is value:
        return [str(value).strip()]
    return [text for item in items for text in _texts(item)]


def _is_asked(value: Any, sample: Sample) -> bool:
    """Whether the questions repeat the value, as they do once a dataset's choices have been written into them."""
    asked = "\n".join(message.text for message in sample.messages if message.role != "assistant")
    return all(_has_words(asked, text) for text in _texts(value))


def _has_words(text: str, words: str) -> bool:
    """Whether `words` occur whole, so that the choice "no" is not found in "know"."""
    if not words:
        return True
    pieces = text.split(words)
    return any(not before[-1:].isalnum() and not after[:1].isalnum() for before, after in pairwise(pieces))


@lru_cache(1024)
def _near_miss(name: str) -> str | None:
    return closest(name, _OPTIONAL, 0.8) if len(name) < 20 and name not in _OPTIONAL else None


def _is_more_media(name: str, value: Any, sample: Sample, root: Path) -> bool:
    """Many datasets also record the URL or the first name of the media that they use. That is not more media."""
    for item in as_items(value):
        if isinstance(item, dict) and not is_bytes(item):
            item = item.get("path") or item
        if not isinstance(item, str | os.PathLike) or str(item).startswith("data:"):
            return modality_of_item(item) is not None or is_bytes(item)
        is_numbered = _NUMBERED_MEDIA.fullmatch(name)
        if "://" in str(item) and not is_numbered:
            continue
        path = local_path(os.fspath(item), str(root))
        if (is_numbered or _is_file(path)) and not _is_used(path, sample):
            return True
    return False


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path's raises for a name that is too long)


def _is_used(path: str, sample: Sample) -> bool:
    return any(_is_same(path, file) for item in sample.items for file in item.files)


def _is_same(path: str, file: File) -> bool:
    if isinstance(file, Clip):
        file = file.file
    if isinstance(file, Local):
        return path == file.path or Path(path).absolute() == Path(file).absolute()
    return Path(path).name == Path(file.name).name


def check_no_path_as_text(sample: Sample, root: Path) -> None:
    """Raises if a line of a message is only the name of a file that the row was evidently meant to read."""
    for message in sample.messages:
        for part in message.parts:
            if type(part) is not str or "." not in part[-6:-1] or message.role not in ("user", "assistant"):
                continue
            name = part.rpartition("\n")[2].strip()  # an input column follows its instruction on a new line
            modality = modality_of(name)
            if len(name) > _MAX_PATH or not (modality or name.lower().endswith(_OTHER_SUFFIXES)):
                continue
            path = local_path(name, str(root))
            is_whole_question = message.role == "user" and part.split() == [name] and not sample.items
            if modality and (is_whole_question or _is_file(path)) and not _is_used(path, sample):
                remedy = f"name its column with --columns.{modality}, or write <{modality}> and list the file"
            elif not modality and name == part.strip() and _is_file(path):
                remedy = "give the text itself, or an image, audio or video file"
            else:
                continue
            raise AnytuneError(f"the path {name!r:.80} would be learnt as the {message.role}'s text; {remedy}")

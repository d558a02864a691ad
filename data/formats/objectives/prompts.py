"""Rows that need no answer: prompts for rewards, and media with a text that a teacher reads in its place."""

from dataclasses import replace
from typing import Any

from anytune.data.formats.columns import ANSWERS, CAPTIONS, CONVERSATIONS, PROMPTS, Fields, choose, is_filled, take
from anytune.data.formats.instructions import NO_ANSWER, has_media_column
from anytune.data.formats.objectives.pairs import Convert, as_prompt, set_answer
from anytune.data.formats.values import as_items, as_text, is_blank
from anytune.data.problems import BadRow, Kind
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, plural

SOLUTIONS = ("solution", "ground_truth")


def read_for_rewards(fields: Fields, convert: Convert, max_nesting: int, needs_answer: bool) -> list[Sample]:
    """The prompt is all that comes before the last answer, if the row has one."""
    if needs_answer and is_filled(fields, SOLUTIONS) and not is_filled(fields, ANSWERS):
        fields["answer"] = take(fields, SOLUTIONS, "answer")
    _complete(fields, max_nesting)
    samples = convert(fields)
    if needs_answer and not all(sample.has_answer and sample.messages[-1].text.strip() for sample in samples):
        raise BadRow("it has no answer to compare a reply with; name one with --columns.answer", Kind.EMPTY)
    return [
        replace(sample, messages=(*as_prompt(sample.messages[:-1]), replace(sample.messages[-1], trains=True)))
        for sample in samples
    ]


def read_for_teacher(fields: Fields, convert: Convert, max_nesting: int) -> list[Sample]:
    """A transcript or a caption is no answer here. It stands for the row's media."""
    has_conversation = is_filled(fields, CONVERSATIONS)
    if not has_conversation and not is_filled(fields, PROMPTS):
        answer = take(fields, ANSWERS, "answer") if is_filled(fields, CAPTIONS) else None
        samples = convert(fields)
        if not is_blank(answer):
            samples = [sample.with_answer(as_text(answer, "the answer")) for sample in samples]
        return [_checked(sample) for sample in samples]

    name = choose(fields, CAPTIONS, "transcript") if has_conversation or has_media_column(fields) else None
    texts = fields.pop(name) if name else None
    _complete(fields, max_nesting)
    samples = convert(fields)
    if name and not samples[0].media:
        fields[name] = texts
    elif not is_blank(texts):
        samples = [_with_texts(sample, as_items(texts), str(name)) for sample in samples]
    return [_checked(sample) for sample in samples]


def _complete(fields: Fields, max_nesting: int) -> None:
    """Joins an answer in a column to the conversation, or notes that a question has none."""
    if is_filled(fields, CONVERSATIONS):
        if is_filled(fields, ANSWERS):
            set_answer(fields, take(fields, ANSWERS, "answer"), max_nesting)
    elif is_filled(fields, PROMPTS) and not is_filled(fields, (*ANSWERS, *CAPTIONS)):
        for name in ANSWERS:
            fields.pop(name, None)
        fields["answer"] = NO_ANSWER


def _with_texts(sample: Sample, texts: list[Any], column: str) -> Sample:
    if len(texts) != len(sample.media):
        counts = f"{plural(len(sample.media), 'media item')}, and {column!r} has {plural(len(texts), 'text')}"
        raise BadRow(f"it has {counts}; give one for each, in order", Kind.MARKERS)
    remaining = iter(texts)
    return sample.with_media(lambda item: replace(item, text=as_text(next(remaining), f"a text of {column!r}")))


def _checked(sample: Sample) -> Sample:
    for item in sample.media:
        if not (item.text or "").strip():
            remedy = "give a transcript or caption column, or name one with --columns.transcript"
            raise AnytuneError(f"the teacher has no text to read in place of its {item.modality}; {remedy}")
    return sample

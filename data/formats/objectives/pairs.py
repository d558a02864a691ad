"""Preference pairs: canonical, TRL, LLaMA-Factory, ms-swift and OpenAI."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from anytune.data.formats.columns import (
    ANSWERS,
    CAPTIONS,
    CHOSEN,
    CONVERSATIONS,
    INPUTS,
    PROMPTS,
    REJECTED,
    SYSTEMS,
    Fields,
    choose,
    is_filled,
    take,
)
from anytune.data.formats.conversations import role_of
from anytune.data.formats.instructions import has_media_column
from anytune.data.formats.values import as_text, is_blank, parse_if_json
from anytune.data.problems import BadRow, Kind
from anytune.data.sample import Message, Sample
from anytune.errors import AnytuneError

Convert = Callable[[Fields], list[Sample]]
"""Reads fields as a supervised row, and removes those that it has used."""
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")


def is_pair(names: Collection[str]) -> bool:
    return any(name in names for name in REJECTED)


def unpack_openai(fields: Fields) -> None:
    """OpenAI nests the prompt and its tools in `input`."""
    prompt = fields.get("input")
    if isinstance(prompt, Mapping) and "messages" in prompt:
        fields |= {name: value for name, value in fields.pop("input").items() if name != "parallel_tool_calls"}


def read_pair(fields: Fields, convert: Convert, max_nesting: int) -> Sample:
    """Reads the row twice, once with each answer, and so takes its prompt in any format that a supervised row can."""
    # ms-swift has the chosen answer where a supervised row has its answer.
    chosen_is_answer = fields.keys().isdisjoint(CHOSEN) and is_filled(fields, CONVERSATIONS + ANSWERS)
    chosen, rejected = take(fields, CHOSEN, "chosen"), take(fields, REJECTED, "rejected")
    if is_blank(rejected):
        raise _missing("rejected")
    if is_blank(chosen) and not chosen_is_answer:
        raise _missing("chosen")
    if isinstance(chosen, str) and isinstance(rejected, str) and not _has_prompt(fields):
        chosen, rejected = _as_conversations(chosen, rejected, fields)

    others = dict(fields)
    if not chosen_is_answer:
        set_answer(fields, chosen, max_nesting)
    set_answer(others, rejected, max_nesting)
    better, worse = convert(fields), convert(others)
    if len(better) > 1:
        raise AnytuneError("it gives several samples, and a preference pair is one")
    return _join(better[0], worse[0])


def answer_with_chosen(fields: Fields, max_nesting: int) -> None:
    """Makes the chosen answer that of a supervised row, unless the row has another."""
    turns = parse_if_json(fields.get(choose(fields, CONVERSATIONS, "messages") or ""), max_nesting)
    ends_in_answer = isinstance(turns, list | tuple) and turns and role_of(turns[-1]) == "assistant"
    is_caption_pair = is_filled(fields, CAPTIONS) and not is_filled(fields, CONVERSATIONS + PROMPTS)
    if ends_in_answer or is_caption_pair or is_filled(fields, ANSWERS):
        return
    chosen = take(fields, CHOSEN, "chosen")
    if is_blank(chosen):
        raise _missing("chosen")
    if isinstance(chosen, str) and _SPEAKER.match(chosen) and not _has_prompt(fields):
        chosen = _split_at_speakers(chosen)
    set_answer(fields, chosen, max_nesting)


def _missing(side: str) -> BadRow:
    return BadRow(f"it has no {side} answer; if another column holds that, name it with --columns.{side}", Kind.EMPTY)


def set_answer(fields: Fields, answer: Any, max_nesting: int) -> None:
    """Makes a text or messages the row's last answer, in place of any that it has. They may repeat the prompt."""
    turns = _as_turns(answer, max_nesting)
    for name in ANSWERS:
        fields.pop(name, None)
    if role_of(turns[0]) in ("system", "user"):
        for name in (*CONVERSATIONS, *PROMPTS):
            _check_repeated(name, fields.pop(name, None), turns, max_nesting)
        fields["messages"] = turns
        return

    column = choose(fields, CONVERSATIONS, "messages")
    earlier = parse_if_json(fields[column], max_nesting) if column else None
    if column and isinstance(earlier, list | tuple) and earlier:
        fields[column] = [*(earlier[:-1] if role_of(earlier[-1]) == "assistant" else earlier), *turns]
    elif _is_plain_text(turns):
        fields["answer"] = turns[0]["content"][0]
    else:
        fields["answer"] = turns


def _check_repeated(name: str, prompt: Any, conversation: list[Any], max_nesting: int) -> None:
    """An answer that is a whole conversation takes the prompt's place, so it must have all of the prompt's turns."""
    if is_blank(prompt):
        return
    turns = _as_turns(prompt, max_nesting)
    if role_of(turns[-1]) == "assistant":  # a text too, which is only the first question
        turns = turns[:-1]
    if any(turn not in conversation for turn in turns):
        cause = f"{name!r} has turns that the answer's own conversation lacks, and they would be lost"
        raise AnytuneError(f"{cause}; put them in both, or give --ignore_columns {name}")


def _as_turns(answer: Any, max_nesting: int) -> list[Any]:
    if isinstance(answer, str) and re.match(r'\s*\[?\s*\{\s*"(role|from|content|value)"', answer):
        try:
            parsed = parse_if_json(answer, max_nesting)
        except AnytuneError:  # an answer may itself be faulty JSON
            parsed = None
        if parsed and all(map(role_of, parsed if isinstance(parsed, list) else [parsed])):
            answer = parsed
    elif not isinstance(answer, str):
        answer = parse_if_json(answer, max_nesting)
    if isinstance(answer, Mapping):
        return [answer]
    if isinstance(answer, list | tuple):
        if not all(isinstance(turn, Mapping) for turn in answer):
            raise AnytuneError("an answer should be one text, or a list of messages")
        return list(answer)
    return [{"role": "assistant", "content": [as_text(answer, "an answer")]}]


def _is_plain_text(turns: list[Any]) -> bool:
    content = turns[0].get("content")
    return len(turns) == 1 and len(turns[0]) == 2 and isinstance(content, list) and list(map(type, content)) == [str]


def _has_prompt(fields: Fields) -> bool:
    return is_filled(fields, CONVERSATIONS + PROMPTS + INPUTS) or has_media_column(fields)


def _split_at_speakers(text: str) -> list[Any]:
    pieces = _SPEAKER.split(text)[1:]
    return [{"role": role, "content": [said]} for role, said in zip(pieces[::2], pieces[1::2], strict=True)]


def _as_conversations(chosen: str, rejected: str, others: Fields) -> tuple[Any, Any]:
    """TRL takes what two texts begin with for their prompt. Anthropic's HH-RLHF names the speakers in them."""
    texts = chosen, rejected
    if all(_SPEAKER.match(text) for text in texts):
        return _split_at_speakers(chosen), _split_at_speakers(rejected)
    for name, value in others.items():
        if isinstance(value, str) and re.search(r"[^\d\s.+-]", value) and name not in SYSTEMS:
            remedy = f"give --columns.prompt {name}, or --ignore_columns {name}"
            raise AnytuneError(f"{name!r:.80} may be the prompt; {remedy}")

    words = zip(*(re.findall(r"\s*\S+", text)[:-1] for text in texts), strict=False)
    prompt = "".join(word for word, _ in takewhile(lambda pair: pair[0] == pair[1], words))
    if not prompt:
        raise AnytuneError("it has two answers and no prompt; name that with --columns.prompt or --columns.messages")
    question = {"role": "user", "content": [prompt]}
    first, second = ([question, {"role": "assistant", "content": [text[len(prompt) :].lstrip()]}] for text in texts)
    return first, second


def _join(better: Sample, worse: Sample) -> Sample:
    """The prompt ends where the conversations part, and at the latest before the last answer of either."""
    pairs = zip(better.messages[:-1], worse.messages[:-1], strict=False)
    length = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    chosen, rejected = better.messages[length:], worse.messages[length:]
    if not all(turns[0].role == "assistant" and turns[0].trains for turns in (chosen, rejected)):
        raise AnytuneError("its chosen and its rejected conversation should have the same prompt, and then an answer")
    if any(not isinstance(part, str) for turn in (*chosen, *rejected) for part in turn.parts):
        raise AnytuneError("objective dpo takes media only in the prompt")
    return replace(better, messages=(*as_prompt(better.messages[:length]), *chosen), rejected=rejected)


def as_prompt(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Returns the messages with no answer among them to learn from."""
    return tuple(replace(turn, trains=False) if turn.role == "assistant" else turn for turn in messages)

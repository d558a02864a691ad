"""Conversations as text, through the LM's own chat template.

To learn where things land in the rendered text, marks are put into the messages beforehand. Searching afterwards
would fail where one text occurs twice, or where the template trims it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Any

from jinja2 import TemplateError

from anytune.data.sample import Message, Sample
from anytune.errors import AnytuneError, first_line

# Unicode sets these noncharacters aside for a program's internal use.
MEDIA, _ANSWER, _ANSWER_END, _SAID, _TYPED = "\ufdd0", "\ufdd1", "\ufdd2", "\ufdd3", "\ufdd4"
_MARK = re.compile(f"[{_ANSWER}-{_TYPED}]")
_RESERVED = re.compile(f"[{MEDIA}-{_TYPED}]")

_PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools:\\n' }}{{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}{{ ':\\n' }}{{ message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
_QUESTION, _REPLY = Message("user", ("Hi",)), Message("assistant", ("Hello",))


@dataclass(frozen=True)
class Rendering:
    text: str  # holds MEDIA in place of each item
    answers: list[tuple[int, int]]  # the characters that the model should write, end token included
    typed: set[int]  # where control tokens start that came from a message and not from the template


class ChatFormat:
    """A tokenizer's chat template, with what can be learnt about it from sample conversations."""

    def __init__(self, tokenizer: Any, parse_control_tokens: bool) -> None:
        self.tokenizer = tokenizer
        self.parse_control_tokens = parse_control_tokens
        if not tokenizer.chat_template:
            wants_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = ("{{ bos_token }}" if wants_bos else "") + _PLAIN_TEMPLATE

        history = [_plain(_QUESTION), _plain(_REPLY), _plain(_QUESTION)]
        controls = _control_tokens(tokenizer, self._apply(history, None, False))
        self.control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._end_of_turn = re.compile(rf"\s*(?:{self.control.pattern})")
        self._prompt_surplus = self._find_prompt_surplus()

        example = self.render(Sample("the chat template", (_QUESTION, _REPLY, _QUESTION, _REPLY)))
        answers = [example.text[start:end] for start, end in example.answers]
        self.end_tokens = {self.control.findall(answer)[-1] for answer in answers}
        before, _, after = answers[-1].partition("Hello")
        self._pads_answers = before.endswith(" ") or after.startswith(" ")
        self._scaffold = self._decode(tokenizer.encode(before, add_special_tokens=False))

    def _find_prompt_surplus(self) -> str | None:
        """The end of the generation prompt that an answered turn lacks, such as an opened `<think>`.

        Prompts leave it off, so that prediction starts from what training saw. None means that the generation prompt
        is of no use: the template has none, or writes earlier turns differently for it.
        """
        question = [_plain(_QUESTION)]
        prompt = self._apply(question, None, True)
        answered = self._apply([*question, _plain(_REPLY)], None, False)
        if prompt == self._apply(question, None, False):
            return None
        common = sum(takewhile(bool, map(str.__eq__, prompt, answered)))
        for token in self.tokenizer.added_tokens_decoder.values():
            start = prompt.rfind(token.content)
            if 0 <= start < common < start + len(token.content):
                common = start
        return prompt[common:] if common > prompt.rfind("Hi") + 1 else None

    def answer_text(self, ids: list[int], media_at: Sequence[int] = ()) -> str:
        """What the model wrote, less what the template puts around every answer, such as an empty `<think>` block.

        It has MEDIA after each number of tokens in `media_at`.
        """
        text = self._decode(ids, media_at)
        return "" if self._scaffold.startswith(text) else text.removeprefix(self._scaffold)

    def _decode(self, ids: list[int], media_at: Sequence[int] = ()) -> str:
        def decode(count: int) -> str:
            return self.tokenizer.decode(ids[:count], skip_special_tokens=True, clean_up_tokenization_spaces=False)

        # Decoding the stretches apart would lose the space that one starts with.
        whole = decode(len(ids)).replace(MEDIA, "\ufffd")
        cuts = [0, *(len(decode(count)) for count in media_at), len(whole)]
        text = MEDIA.join(whole[start:end] for start, end in pairwise(cuts))
        return text.strip(" ") if self._pads_answers else text

    def render(self, sample: Sample) -> Rendering:
        """The whole conversation, with its answers located."""
        messages = [{"role": message.role, "content": self._marked(message)} for message in sample.messages]
        text = self._apply(messages, sample.tools, False)
        self._verify(sample, text)
        return _read_marks(self._close_answers(self._open_answers(text, messages, sample)))

    def render_prompt(self, sample: Sample) -> Rendering:
        """The conversation up to where its next answer begins."""
        messages = [{"role": message.role, "content": self._marked(message)} for message in sample.messages]
        self._verify(sample, self._apply(messages, sample.tools, False))
        return _read_marks(self._close_answers(self._prompt(messages, sample)))

    def _prompt(self, messages: list[dict[str, str]], sample: Sample) -> str:
        if self._prompt_surplus is not None:
            return self._apply(messages, sample.tools, True).removesuffix(self._prompt_surplus)
        answered = self._apply([*messages, {"role": "assistant", "content": self._marked(_REPLY)}], sample.tools, False)
        return answered[: answered.rindex(_ANSWER)].rstrip(" ")

    def _marked(self, message: Message) -> str:
        if any(isinstance(part, str) and _RESERVED.search(part) for part in message.parts):
            raise AnytuneError("a message holds one of the noncharacters U+FDD0 to U+FDD4, which are reserved")
        text = _plain(message)["content"]
        if not self.parse_control_tokens:
            text = self.control.sub(lambda match: _TYPED + match[0], text)
        if message.role != "assistant":
            return text
        # Marks go inside the outer white space, so that a template which trims it still can.
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        return text[:start] + _ANSWER + text[start:end] + _ANSWER_END + text[end:]

    def _apply(self, messages: list[dict[str, str]], tools: Any, add_generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise AnytuneError(f"the LM's chat template refuses the conversation: {first_line(error)}") from error

    def _verify(self, sample: Sample, marked: str) -> None:
        messages = [_plain(message) for message in sample.messages]
        answers = sum(message["role"] == "assistant" for message in messages)
        stand_ins = [{"role": message.role, "content": _SAID} for message in sample.messages]
        written = self._apply(stand_ins, sample.tools, False).count(_SAID)
        if marked.count(_ANSWER_END) != answers or written < len(messages):
            raise AnytuneError("the LM's chat template leaves out a message; it may not know that role")
        if marked.count(MEDIA) != len(sample.media) + len(sample.outputs):
            raise AnytuneError("the LM's chat template drops or repeats a media marker")
        if _MARK.sub("", marked) != self._apply(messages, sample.tools, False):
            raise AnytuneError("the LM's chat template rewrites a message, so its answers cannot be located")

    def _open_answers(self, text: str, messages: list[dict[str, str]], sample: Sample) -> str:
        """Moves each answer's start back to where generation would begin."""
        turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        ends = [match.start() for match in re.finditer(_ANSWER_END, text)]
        pieces, done = [], 0
        for turn, end in zip(turns, ends, strict=True):
            prompt = self._prompt(messages[:turn], sample)
            start = len(prompt) if done <= len(prompt) <= end and text.startswith(prompt) else end
            if (mark := text.find(_ANSWER, done, end)) >= 0:
                start = min(start, mark)
            if start == end:
                raise AnytuneError("the LM's chat template rewrites an answer, so its start cannot be located")
            pieces += [text[done:start], _ANSWER, text[start:end].replace(_ANSWER, "")]
            done = end
        return "".join(pieces) + text[done:]

    def _close_answers(self, text: str) -> str:
        """Moves each answer's end past the token that ends the turn."""
        first, *rests = text.split(_ANSWER_END)
        pieces = [first]
        for rest in rests:
            if ending := self._end_of_turn.match(rest):
                pieces += [ending[0], _ANSWER_END, rest[ending.end() :]]
            elif self.tokenizer.eos_token:
                # Without a token that ends the turn, the model could never learn to stop.
                pieces += [self.tokenizer.eos_token, _ANSWER_END, rest]
            else:
                raise AnytuneError("the tokenizer has no token to end an answer with; give it an eos_token")
        return "".join(pieces)


def _control_tokens(tokenizer: Any, rendered: str) -> set[str]:
    """Special tokens, and unflagged ones that the template writes, since some tokenizers flag no role tokens.

    Of those, paired tags such as `<think>` and `</think>` are left out, as messages are meant to hold them.
    """
    added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
    paired = {tag for end in added if end.startswith("</") and f"<{end[2:]}" in added for tag in (end, f"<{end[2:]}")}
    return {token for token, special in added.items() if special or (token in rendered and token not in paired)}


def _plain(message: Message) -> dict[str, str]:
    content = "".join(part if isinstance(part, str) else MEDIA for part in message.parts)
    return {"role": message.role, "content": content}


def _read_marks(marked: str) -> Rendering:
    answers, typed, start = [], set(), 0
    for earlier, mark in enumerate(_MARK.finditer(marked)):
        position = mark.start() - earlier
        if mark[0] == _ANSWER:
            start = position
        elif mark[0] == _ANSWER_END:
            answers.append((start, position))
        elif mark[0] == _TYPED:
            typed.add(position)
    return Rendering(_MARK.sub("", marked), answers, typed)

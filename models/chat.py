"""Conversations as text, through the LM's own chat template.

To learn where things land in the rendered text, marks are put into the messages beforehand. Searching afterwards
would fail where one text occurs twice, or where the template trims it.
"""

import re
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from anytune.data.sample import Media, Message, Sample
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
        rendered = self._apply(history, None, False)
        self._has_generation_prompt = rendered != self._apply(history, None, True)
        # Some tokenizers leave their role tokens unflagged, so those that the template writes count too.
        controls = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content.strip() and (token.special or token.content in rendered)
        }
        self.control = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._end_of_turn = re.compile(rf"\s*(?:{self.control.pattern})")

        example = self.render(Sample("the chat template", (_QUESTION, _REPLY, _QUESTION, _REPLY)))
        answers = [example.text[start:end] for start, end in example.answers]
        self.end_tokens = {self.control.findall(answer)[-1] for answer in answers}
        self.pads_answers = " Hello" in answers[-1] or "Hello " in answers[-1]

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
        if self._has_generation_prompt:
            return self._apply(messages, sample.tools, True)
        answered = self._apply([*messages, {"role": "assistant", "content": self._marked(_REPLY)}], sample.tools, False)
        return answered[: answered.rindex(_ANSWER)].rstrip(" ")

    def _marked(self, message: Message) -> str:
        if any(isinstance(part, str) and _RESERVED.search(part) for part in message.parts):
            raise AnytuneError("a message holds one of the noncharacters U+FDD0 to U+FDD4, which are reserved")
        text = _plain(message)["content"]
        if not self.parse_control_tokens:
            text = self.control.sub(lambda match: _TYPED + match[0], text)
        if not text.strip():
            return text
        # Marks go inside the outer white space, so that a template which trims it still can.
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        opening, closing = (_ANSWER, _ANSWER_END) if message.role == "assistant" else ("", _SAID)
        return text[:start] + opening + text[start:end] + closing + text[end:]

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
        others = sum(message["role"] != "assistant" and bool(message["content"].strip()) for message in messages)
        if marked.count(_ANSWER_END) != answers or marked.count(_SAID) < others:
            raise AnytuneError("the LM's chat template leaves out a message; it may not know that role")
        if marked.count(MEDIA) != len(sample.media):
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


def _plain(message: Message) -> dict[str, str]:
    content = "".join(MEDIA if isinstance(part, Media) else part for part in message.parts)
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

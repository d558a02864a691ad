"""The teacher of distillation: what it reads of a row, what it predicts, and the answers that it writes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from anytune.agent.objectives.replies import ReplySource
from anytune.data.memo import repr_digest
from anytune.data.sample import Media, Sample
from anytune.errors import AnytuneError
from anytune.models.chat_model import ChatModel
from anytune.models.kernels.kl_divergence import Predictions
from anytune.models.lm.lora import lora_disabled
from anytune.models.lm.token_losses import RecordPredictions
from anytune.models.processing.batch import IGNORE, Example
from anytune.models.protocol import Forward


class Teacher:
    """It is another LM, or the student's own without LoRA."""

    def __init__(self, source: ReplySource, student: ChatModel) -> None:
        self._source, self._model, self._student, self.ranks = source, source.model, student, source.ranks
        self.answers: dict[str, str] = {}
        """What it has written, by a digest of the prompt. Every rank has them all."""
        self.written: list[dict[str, Any]] = []
        """On rank 0, those that are yet to be logged."""
        if self._model is not student:
            _check_vocabulary(self._model, student)

    def answered(self, sample: Sample) -> Sample:
        """Returns the sample with the teacher's answer, if it lacks one and that has been written."""
        answer = None if sample.has_answer else self.answers.get(_key_of(sample))
        return sample if answer is None else sample.with_answer(answer)

    def write_answers(self, samples: Sequence[Sample]) -> None:
        """Answers those of this rank's samples that need it, greedily. Every rank must call it."""
        lacking = {_key_of(sample): sample for sample in map(self.answered, samples) if not sample.has_answer}
        prompts = [_as_text(replace(sample, messages=sample.messages[:-1])) for sample in lacking.values()]
        with self._as_teacher():
            replies = [rollout.reply.text for [rollout] in self._source.replies(prompts)]
        records = [(one.origin, one.messages[-1].text, reply) for one, reply in zip(prompts, replies, strict=True)]
        for found in self.ranks.all_gather_object(dict(zip(lacking, records, strict=True))):
            for key, (origin, prompt, reply) in found.items():
                if key not in self.answers and self.ranks.rank == 0:
                    self.written.append({"origin": origin, "prompt": prompt, "reply": reply})
                self.answers.setdefault(key, reply)

    def aligned(self, own: Example, sample: Sample) -> tuple[Example, Example]:
        """Returns the student's example and the teacher's, with the labels that max_length has left to both."""
        teachers = self._model.processor.example(_as_text(sample))
        labels, teachers_labels = _labels(own, self._student), _labels(teachers, self._model)
        if labels == teachers_labels:
            return own, teachers
        count = min(len(labels), len(teachers_labels))
        is_cut = (own.truncated or teachers.truncated) and not (own.more_sequences or teachers.more_sequences)
        if not is_cut or labels[:count] != teachers_labels[:count]:
            cause = "as their chat templates differ, or max_length cuts them at different answers"
            raise AnytuneError(f"{sample.origin}: the teacher and the model have other tokens for its answers, {cause}")
        return _with_first_labels(own, count), _with_first_labels(teachers, count)

    @torch.no_grad()
    def predict(self, examples: Sequence[Example], student: Forward) -> Predictions:
        """Every rank must call it as often."""
        recorder, forward = RecordPredictions(), student if self._model is self._student else self._model
        with self._as_teacher():
            forward(self._model.batch_of(examples), loss=recorder)
        return recorder.predictions

    def _as_teacher(self) -> AbstractContextManager[None]:
        return lora_disabled(self._model.lm) if self._model is self._student else nullcontext()


def _as_text(sample: Sample) -> Sample:
    messages = []
    for message in sample.messages:
        text = "".join(str(part.text if isinstance(part, Media) else part) for part in message.parts)
        messages.append(replace(message, parts=(text,) if text else ()))
    return replace(sample, messages=tuple(messages))


def _key_of(sample: Sample) -> str:
    turns = [(turn.role, turn.text, turn.extras) for turn in _as_text(sample).messages[:-1]]
    return repr_digest([turns, sample.tools])


def _labels(example: Example, model: ChatModel) -> list[int]:
    """Returns them as the chat template has written them."""
    written = {label: token for token, label in model.processor.relabelled.items()}
    targets = (target for sequence in example.sequences for target in sequence.targets)
    return [written.get(target, target) for target in targets if target != IGNORE]


def _with_first_labels(example: Example, count: int) -> Example:
    end = [position for position, target in enumerate(example.targets) if target != IGNORE][count - 1] + 1
    media = tuple(span for span in example.media if span.start < end)
    return replace(example, ids=example.ids[:end], targets=example.targets[:end], media=media)


def _check_vocabulary(teacher: ChatModel, student: ChatModel) -> None:
    """A multimodal model may have added tokens that its text-only relative lacks."""
    ours, theirs = (model.processor.chat.tokenizer for model in (student, teacher))
    added = {*ours.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    differing = {token for token, id_ in ours.get_vocab().items() ^ theirs.get_vocab().items() if id_ not in added}
    if differing:
        example = f"{len(differing):,} tokens, such as {min(differing)!r}"
        raise AnytuneError(f"the teacher {teacher.recipe.llm} needs the model's vocabulary, and differs in {example}")

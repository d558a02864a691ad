"""Distillation: the KL divergence from a teacher that reads a text in place of each media item, as in Ultravox."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from anytune.agent.objectives.base import Generated, MetricSums, Objective
from anytune.agent.objectives.teacher import Teacher
from anytune.data.sample import Sample
from anytune.models.chat_model import ChatModel
from anytune.models.lm.token_losses import KLDivergence
from anytune.models.processing.batch import TokenBatch
from anytune.models.protocol import Forward, LMOutput, StepOutput


class DistillationLoss(Objective):
    """The payload of each example is the teacher's, which has the same labels."""

    teacher: Teacher

    def __init__(self, student: ChatModel, teacher: Teacher) -> None:
        self._student, self.teacher = student, teacher

    def process(self, model: Any, samples: Sequence[Sample]) -> TokenBatch:
        examples = []
        for sample in map(self.teacher.answered, samples):
            own, teachers = self.teacher.aligned(model.processor.example(sample), sample)
            examples.append(replace(own, payload=teachers))
        batch: TokenBatch = model.batch_of(examples)
        return batch

    def counts(self, batch: Any) -> Mapping[str, int]:
        return {**batch.counts, "kl": batch.counts["lm"], "router": len(batch.examples)}

    def generate(self, rows: Mapping[int, Sample], step: int | None) -> Generated | None:
        """The rows may have been processed before the teacher had answered them."""
        samples = list(rows.values())
        if not self.teacher.ranks.all_gather([not all(sample.has_answer for sample in samples)]).any():
            return None
        self.teacher.write_answers(samples)
        return Generated(self.teacher.ranks.run_together(lambda: self.process(self._student, samples)), MetricSums())

    def __call__(self, model: Forward, micro_batch: Any) -> StepOutput:
        predictions = self.teacher.predict([example.payload for example in micro_batch.examples], model)
        output: LMOutput = model(micro_batch, loss=KLDivergence(predictions))
        losses = {"kl": -output.logprobs.sum(), **output.aux_losses}
        return StepOutput(losses, {"accuracy": (100.0 * output.correct, len(output.logprobs))})

    def state_dict(self) -> dict[str, Any]:
        return {"answers": self.teacher.answers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.teacher.answers.update(state.get("answers", {}))

    def take_examples(self) -> list[dict[str, Any]]:
        written, self.teacher.written = self.teacher.written, []
        return written

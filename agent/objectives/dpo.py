"""Direct preference optimization (Rafailov et al., 2023), and its variants IPO and SimPO."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from anytune.agent.distributed.collectives import Ranks
from anytune.agent.objectives.base import Objective
from anytune.agent.objectives.reference import Reference, RememberedLogprobs
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.models.processing.batch import IGNORE, TokenBatch
from anytune.models.protocol import Forward, LMOutput, StepOutput
from anytune.options import TrainOptions

_LIKELIER = "chosen_is_likelier"


class PreferenceLoss(Objective):
    """A micro-batch holds each pair's chosen example, and then its rejected one."""

    def __init__(self, options: TrainOptions, ranks: Ranks, reference: Reference | None) -> None:
        self._options, self.reference = options, reference
        self.remembered = reference and RememberedLogprobs(reference, ranks)

    def process(self, model: Any, samples: Sequence[Sample]) -> TokenBatch:
        examples = []
        for group, sample in enumerate(samples):
            if not sample.rejected:
                raise AnytuneError(f"{sample.origin}: it has no rejected answer")
            for example in model.processor.examples(sample):
                examples.append(replace(example, group=group, payload=RememberedLogprobs.key_of(example)))
        return model.batch_of(examples)

    def counts(self, batch: Any) -> Mapping[str, int]:
        chosen = [sequence for example in batch.examples[0::2] for sequence in example.sequences]
        labels = sum(target != IGNORE for sequence in chosen for target in sequence.targets)
        return {**batch.counts, "preference": len(batch.examples) // 2, "lm": labels, "router": len(batch.examples)}

    def run_reference(self, model: Forward, micro_batches: Sequence[Any]) -> None:
        if self.remembered:
            self.remembered.compute_missing(model, micro_batches)

    def __call__(self, model: Forward, micro_batch: Any) -> StepOutput:
        options = self._options
        output: LMOutput = model(micro_batch)
        logprobs = output.sequence_logprobs()
        lengths = _like(logprobs, output.lengths)
        scores = logprobs
        if self.remembered:
            scores = logprobs - _like(logprobs, self.remembered.of(micro_batch))
        rewards = options.beta * (scores / lengths if options.dpo_loss == "simpo" else scores)
        margins = rewards[0::2] - rewards[1::2]

        if options.dpo_loss == "ipo":
            means = scores / lengths
            losses = (means[0::2] - means[1::2] - 1 / (2 * options.beta)) ** 2
        else:
            logits = margins - options.simpo_margin if options.dpo_loss == "simpo" else margins
            smoothing = options.dpo_label_smoothing
            losses = -(1 - smoothing) * F.logsigmoid(logits) - smoothing * F.logsigmoid(-logits)

        terms = {"preference": losses.sum(), **output.aux_losses}
        if options.dpo_sft_weight:
            terms["lm"] = -options.dpo_sft_weight * logprobs[0::2].sum()
        metrics = {
            "reward/chosen": rewards[0::2],
            "reward/rejected": rewards[1::2],
            "reward/margin": margins,
            "reward/accuracy": margins > 0,
            _LIKELIER: logprobs[0::2] > logprobs[1::2],
        }
        return StepOutput(terms, {name: (values.sum(), len(values)) for name, values in metrics.items()})

    def state_dict(self) -> dict[str, Any]:
        return self.remembered.state_dict() if self.remembered else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.remembered:
            self.remembered.load_state_dict(state)

    def restart(self) -> None:
        super().restart()
        self.load_state_dict({})


class PairComparison(PreferenceLoss):
    """Evaluates a model that has no reference, and so no rewards."""

    def __call__(self, model: Forward, micro_batch: Any) -> StepOutput:
        return StepOutput({}, {_LIKELIER: super().__call__(model, micro_batch).metrics[_LIKELIER]})


def _like(tensor: Tensor, values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=tensor.dtype).to(tensor.device, non_blocking=True)

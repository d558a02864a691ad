"""Group relative policy optimization (Shao et al., 2024), with the loss averaged over all tokens of an update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from anytune.agent.objectives.base import Generated, MetricSums, Objective
from anytune.agent.objectives.reference import Reference
from anytune.agent.objectives.replies import ReplySource
from anytune.agent.objectives.rewards import Rewards
from anytune.data.sample import Sample
from anytune.models.lm.token_losses import CrossEntropy
from anytune.models.processing.batch import Example
from anytune.models.protocol import Forward, LMOutput, StepOutput
from anytune.models.rollouts import Rollout
from anytune.options import TrainOptions

_EPSILON = 1e-4  # keeps the advantages finite where the rewards barely differ


@dataclass
class _Scored:
    """The payload of a reply's example."""

    advantage: float
    first_logprobs: Tensor | None = None  # of its tokens, under the weights that sampled it
    reference_logprobs: Tensor | None = None


class PolicyLoss(Objective):
    def __init__(
        self, options: TrainOptions, source: ReplySource, rewards: Rewards, reference: Reference | None
    ) -> None:
        self._options, self._source, self._rewards, self.reference = options, source, rewards, reference
        self._token_loss = CrossEntropy(options.grpo_temperature)
        self.passes = options.grpo_iterations

    def counts(self, batch: Any) -> Mapping[str, int]:
        return {**batch.counts, "policy": batch.counts["lm"], "router": len(batch.examples)}

    def generate(self, rows: Mapping[int, Sample], step: int | None) -> Generated:
        options, samples, seeds = self._options, list(rows.values()), None
        if step is not None:
            seeds = [[(options.seed, step, position, n) for n in range(options.grpo_group_size)] for position in rows]
        groups = self._source.replies([_prompt_of(sample) for sample in samples], seeds, options.grpo_temperature)
        texts = [[rollout.reply.text for rollout in group] for group in groups]
        by_reward = self._source.ranks.run_together(lambda: self._rewards.score(samples, texts))
        totals = self._rewards.weighted(by_reward)

        metrics = {"reward": [total for group in totals for total in group]}
        if len(by_reward) > 1:
            metrics |= {f"reward/{name}": sum(scores, []) for name, scores in by_reward.items()}  # noqa: RUF017
        if step is None:  # validation: the policy's loss says nothing of how good the replies are, and the reward does
            sums = MetricSums.of_values(metrics, losses={"policy": (-sum(metrics["reward"]), len(samples))})
            return Generated(self._source.model.batch_of([]), sums)

        replies = [rollout.reply for group in groups for rollout in group]
        metrics["reward_std"] = [stdev(group) for group in totals]
        metrics["no_signal"] = [min(group) == max(group) for group in totals]
        metrics["reply_tokens"] = [reply.tokens for reply in replies]
        metrics["unfinished"] = [reply.finish_reason == "length" for reply in replies]
        if samples:
            self.examples = [_record(samples[0], text, total) for text, total in zip(texts[0], totals[0], strict=True)]

        examples, idle_tokens = self._with_advantages(groups, totals)
        sums = MetricSums.of_values(metrics, losses={"policy": (0.0, idle_tokens)})
        return Generated(self._source.model.batch_of(examples, splits_groups=True), sums)

    def _with_advantages(self, groups: list[list[Rollout]], totals: list[list[float]]) -> tuple[list[Example], int]:
        """A group of equal rewards has no gradient without a KL term, so it is not run, and its tokens only count."""
        examples, idle_tokens = [], 0
        for number, (group, rewards) in enumerate(zip(groups, totals, strict=True)):
            if min(rewards) == max(rewards) and not self.reference:
                idle_tokens += sum(rollout.reply.tokens for rollout in group)
                continue
            mean, spread = fmean(rewards), stdev(rewards) + _EPSILON
            for rollout, reward in zip(group, rewards, strict=True):
                examples.append(replace(rollout.example, group=number, payload=_Scored((reward - mean) / spread)))
        return examples, idle_tokens

    def run_reference(self, model: Forward, micro_batches: Sequence[Any]) -> None:
        if not self.reference:
            return
        with self.reference.in_place():
            for batch in micro_batches:
                output: LMOutput = model(batch, loss=self._token_loss)
                for example, logprobs in zip(batch.examples, output.by_sample(), strict=True):
                    example.payload.reference_logprobs = logprobs

    def __call__(self, model: Forward, micro_batch: Any) -> StepOutput:
        output: LMOutput = model(micro_batch, loss=self._token_loss)
        logprobs, scored = output.logprobs, [example.payload for example in micro_batch.examples]
        for one, own_logprobs in zip(scored, output.by_sample(), strict=True):
            if one.first_logprobs is None:
                one.first_logprobs = own_logprobs.detach()
        no_tokens = logprobs.detach()[:0]
        by_token = [one.advantage for one, length in zip(scored, output.lengths, strict=True) for _ in range(length)]
        advantages = torch.tensor(by_token, dtype=logprobs.dtype).to(logprobs.device, non_blocking=True)

        ratios = (logprobs - torch.cat([no_tokens, *(one.first_logprobs for one in scored)])).exp()
        clipped = ratios.clamp(1 - self._options.grpo_clip[0], 1 + self._options.grpo_clip[-1])
        losses = -torch.minimum(ratios * advantages, clipped * advantages)
        metrics = {}
        if self.passes > 1:
            metrics["clipped"] = ((clipped * advantages < ratios * advantages).sum(), len(logprobs))
        if self.reference:
            difference = torch.cat([no_tokens, *(one.reference_logprobs for one in scored)]) - logprobs
            # Schulman's estimator. The ratio makes its gradient that of the divergence itself.
            divergences = (difference.exp() - difference - 1) * ratios
            losses = losses + self._options.grpo_kl_weight * divergences
            metrics["kl"] = (divergences.sum(), len(logprobs))
        is_validating = not self._source.model.training  # its micro-batches are empty, and only name the loss terms
        return StepOutput({"policy": losses.sum(), **output.aux_losses}, {} if is_validating else metrics)


def _prompt_of(sample: Sample) -> Sample:
    return replace(sample, messages=sample.messages[:-1])


def _record(sample: Sample, reply: str, reward: float) -> dict[str, Any]:
    return {"origin": sample.origin, "prompt": sample.messages[-2].text, "reply": reply, "reward": reward}

"""The options of the objectives."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from anytune.errors import AnytuneError, suggestion
from anytune.options import types as t
from anytune.options.base import Group, Options, option

ObjectiveName = Literal["supervised", "dpo", "grpo", "distill"]
ANSWER_REWARDS = ("exact_match", "wer", "chrf")
PATTERN = "pattern:"
OPTIONS_OF: dict[str, tuple[str, ...]] = {
    "supervised": (),
    "dpo": ("dpo_loss", "dpo_beta", "dpo_label_smoothing", "dpo_sft_weight", "simpo_margin"),
    "grpo": (
        *("rewards", "reward_weights", "grpo_group_size", "grpo_temperature", "grpo_kl_weight", "grpo_iterations"),
        *("grpo_clip", "max_new_tokens"),
    ),
    "distill": ("teacher", "max_new_tokens"),
}


def _check_reward(reward: str) -> str:
    if reward.startswith(PATTERN):
        try:
            re.compile(reward.removeprefix(PATTERN))
        except re.error as error:
            raise ValueError(f"should have a regular expression after {PATTERN} ({error})") from None
    elif reward not in ANSWER_REWARDS and ":" not in reward:
        choices = f"{', '.join(ANSWER_REWARDS)}, {PATTERN}REGEX or file.py:function"
        raise ValueError(f"should each be {choices}{suggestion(reward, ANSWER_REWARDS)}")
    return reward


_Reward = Annotated[t.Text, AfterValidator(_check_reward)]
_Weight = Annotated[float, Field(allow_inf_nan=False)]
_Clip = Annotated[t.ListOf[t.Positive], Field(min_length=1, max_length=2)]


class ObjectiveOptions(Options):
    objective: ObjectiveName = option("supervised", Group.OBJECTIVE)
    """Learn from answers, from preference pairs, from rewards for sampled replies, or from a teacher's predictions."""
    dpo_loss: Literal["sigmoid", "ipo", "simpo"] = option("sigmoid", Group.OBJECTIVE)
    """DPO's own loss, IPO's, or SimPO's, which needs no reference."""
    dpo_beta: t.Positive | None = option(None, Group.OBJECTIVE, "BETA")
    """The scale of the implicit rewards; the higher, the less the model moves. 0.1 by default, and 2 for simpo."""
    dpo_label_smoothing: Annotated[t.NonNegative, Field(lt=0.5)] = option(0.0, Group.OBJECTIVE, "FRACTION")
    """The fraction of pairs that are taken to be the wrong way round."""
    dpo_sft_weight: t.NonNegative = option(0.0, Group.OBJECTIVE, "WEIGHT")
    """The weight of an added supervised loss on the chosen answers."""
    simpo_margin: t.NonNegative = option(0.5, Group.OBJECTIVE, "GAMMA")
    """The margin between the rewards that SimPO aims for."""
    rewards: t.ListOf[_Reward] = option([], Group.OBJECTIVE, "REWARD")
    """What scores a sampled reply: exact_match, wer (as 1 - WER), chrf, pattern:REGEX, or file.py:function."""
    reward_weights: t.ListOf[_Weight] = option([], Group.OBJECTIVE, "WEIGHT")
    """The weight of each reward in their sum; 1 by default."""
    grpo_group_size: Annotated[t.Count, Field(ge=2)] = option(8, Group.OBJECTIVE)
    """The number of replies that are sampled for each prompt."""
    grpo_temperature: t.Positive = option(1.0, Group.OBJECTIVE, "T")
    """The temperature at which they are sampled."""
    grpo_kl_weight: t.NonNegative = option(0.0, Group.OBJECTIVE, "WEIGHT")
    """The weight of the KL divergence from the model as the run started."""
    grpo_iterations: t.Count = option(1, Group.OBJECTIVE)
    """The number of optimizer updates that a step makes from its replies."""
    grpo_clip: _Clip = option([0.2], Group.OBJECTIVE, "EPSILON")
    """How far a token's probability ratio may fall, and rise, over those updates before it is clipped."""
    teacher: t.Source | None = option(None, Group.OBJECTIVE, "MODEL")
    """The LM to distill, which has the same vocabulary. By default, the model's own LM without LoRA."""
    max_new_tokens: t.Count = option(256, Group.OBJECTIVE)
    """The maximum length of a sampled reply, or of an answer that the teacher writes."""

    @property
    def beta(self) -> float:
        return self.dpo_beta or (2.0 if self.dpo_loss == "simpo" else 0.1)

    @property
    def has_reference(self) -> bool:
        """Whether the loss depends on the model as the run started."""
        if self.objective == "dpo":
            return self.dpo_loss != "simpo"
        return self.objective == "grpo" and self.grpo_kl_weight > 0

    @property
    def has_only_built_in_rewards(self) -> bool:
        return bool(self.rewards) and all(one in ANSWER_REWARDS or one.startswith(PATTERN) for one in self.rewards)

    def check_rewards(self) -> None:
        if self.objective != "grpo":
            return
        if not self.rewards:
            raise AnytuneError(f"objective grpo needs rewards, such as --rewards {' or '.join(ANSWER_REWARDS)}")
        if self.reward_weights and len(self.reward_weights) != len(self.rewards):
            raise AnytuneError(f"reward_weights should have one weight for each of the {len(self.rewards)} rewards")

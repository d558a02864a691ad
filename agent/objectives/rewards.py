"""The rewards that score a reply: those that are built in, and the user's functions."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from anytune.agent.normalizers import Normalizer, comparable, load_normalizer
from anytune.data.formats.canonical import to_row
from anytune.data.sample import Sample
from anytune.errors import AnytuneError
from anytune.options import TrainOptions
from anytune.options.objectives import ANSWER_REWARDS, PATTERN
from anytune.plugins import load_class

Reward = Callable[[str, dict[str, Any]], Any]
"""Takes a reply and its row."""
Scores = list[list[float]]
"""For each row, the score of each of its replies."""


class Rewards:
    def __init__(self, options: TrainOptions) -> None:
        self._options, self._weights = options, options.reward_weights or [1.0] * len(options.rewards)
        self._functions: dict[str, Reward] = {}
        for reference in options.rewards:
            name = stem = "pattern" if reference.startswith(PATTERN) else reference.rpartition(":")[2]
            while name in self._functions:
                name = f"{stem}-{len(self._functions) + 1}"
            self._functions[name] = self._load(reference)

    def score(self, samples: Sequence[Sample], replies: Sequence[Sequence[str]]) -> dict[str, Scores]:
        """Returns the scores by the name of their reward."""
        scores: dict[str, Scores] = {name: [] for name in self._functions}
        for sample, texts in zip(samples, replies, strict=True):
            row = self._row_of(sample)
            for name, function in self._functions.items():
                scores[name].append([_call(function, name, text, dict(row), sample.origin) for text in texts])
        return scores

    def weighted(self, scores: dict[str, Scores]) -> Scores:
        """Returns the weighted sum of each reply's scores."""
        return [np.dot(self._weights, by_reward).tolist() for by_reward in zip(*scores.values(), strict=True)]

    def _row_of(self, sample: Sample) -> dict[str, Any]:
        answer = sample.messages[-1].text if sample.has_answer else None
        if self._options.has_only_built_in_rewards:
            return {"answer": answer}  # the whole row may take encoding its media
        row = to_row(sample, self._options.custom_modalities)
        return row | {"messages": row["messages"][: len(sample.messages) - 1], "answer": answer}

    @cached_property
    def _normalizer(self) -> Normalizer | None:
        return load_normalizer(self._options.normalize)

    def _load(self, reference: str) -> Reward:
        if reference in ANSWER_REWARDS:
            compare = {"exact_match": _exact_match, "wer": _one_minus_wer, "chrf": _chrf}[reference]
            normalizer = self._normalizer
            return lambda reply, row: compare(*comparable(row["answer"], reply, normalizer))
        if reference.startswith(PATTERN):
            pattern = re.compile(reference.removeprefix(PATTERN), re.DOTALL)
            return lambda reply, _: bool(pattern.search(reply))

        function: Reward = load_class(reference, "rewards", kind="function")
        try:
            inspect.signature(function).bind("", {})
        except TypeError as error:
            raise AnytuneError(f"rewards: {reference} should take a reply and its row, as in f(reply, row)") from error
        return function


def _call(function: Reward, name: str, reply: str, row: dict[str, Any], origin: str) -> float:
    try:
        value = function(reply, row)
    except (Exception, SystemExit) as error:  # a reward may run code that the model has written
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{traceback.format_exception_only(error)[-1].strip()} ({frame.filename}:{frame.lineno})"
        raise AnytuneError(f"{origin}: the reward {name} failed on the reply {reply!r:.200}: {cause}") from error
    if isinstance(value, np.generic) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 0):
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        problem = f"the reward {name} gave {value!r:.80} for the reply {reply!r:.200}"
        raise AnytuneError(f"{origin}: {problem}; it should return a finite number")
    return float(value)


def _exact_match(answer: str, reply: str) -> bool:
    return answer.strip() == reply.strip()


def _one_minus_wer(answer: str, reply: str) -> float:
    import jiwer  # slow to import

    return 1 - float(jiwer.wer(" ".join(answer.split()), " ".join(reply.split())))


def _chrf(answer: str, reply: str) -> float:
    from sacrebleu import sentence_chrf  # slow to import

    return float(sentence_chrf(reply, [answer]).score) / 100

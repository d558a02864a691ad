"""Validating by free generation: does media come when it should, and only then?"""

import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from anytune.agent.hooks.base import Hook, Run
from anytune.agent.progress import VALIDATION
from anytune.agent.randomness import undisturbed
from anytune.agent.training import Training
from anytune.console import log
from anytune.data.order import shuffled
from anytune.data.sample import Output, Sample
from anytune.errors import first_line
from anytune.models.protocol import Reply
from anytune.options import Sampling

_WHEN_ASKED, _WHEN_NOT_ASKED = "media_when_asked", "no_media_when_not_asked"
_REPLY_TOKENS = 128


class MediaReplies(Hook):
    """Answers some rows greedily, up to their last answer. Half of them ask for media, if the data allows."""

    priority = 11

    def __init__(self, training: Training) -> None:
        self._training = training
        cases = [_case(sample) for sample in training.plan.val.entries.samples]
        asking, others = [case for case in cases if case[1]], [case for case in cases if not case[1]]
        limit = training.options.val_replies
        asking = _spread(asking, max(limit - len(others), (limit + 1) // 2))
        self._cases = asking + _spread(others, limit - len(asking))
        self.val_metrics = tuple({_WHEN_ASKED if wanted else _WHEN_NOT_ASKED for _, wanted in self._cases})

    def after_step(self, run: Run) -> None:
        if VALIDATION + "loss" not in run.metrics:
            return
        cases = [case for case in self._cases if case[0].origin not in self._training.feed.bad_rows.origins]
        ranks, own = self._training.ranks, self._training.ranks.share(cases)
        prompts = [prompt for prompt, _ in own]
        prompts += [prompt for prompt, _ in cases[: -(-len(cases) // ranks.data_size) - len(own)]]  # as many on each
        sampling = Sampling(max_new_tokens=_REPLY_TOKENS, seed=run.options.seed)
        replies = self._training.predictor.drafts(prompts, sampling, self._training.settings.micro_batch_size)
        right: Counter[str] = Counter()
        for (_, wanted), reply in zip(own, replies, strict=False):
            made = {item.modality for item in reply.media}
            right[_WHEN_ASKED if wanted else _WHEN_NOT_ASKED] += wanted <= made if wanted else not made
        names = sorted(self.val_metrics)
        for name, total in zip(names, ranks.totals([right[name] for name in names]), strict=True):
            asked = sum(bool(wanted) == (name == _WHEN_ASKED) for _, wanted in cases)
            run.metrics[VALIDATION + name] = total / asked if asked else math.nan
        # A pipeline may take longer than a collective's timeout, so it runs beside the ranks' meetings.
        with undisturbed(ranks.device), ThreadPoolExecutor(1) as pool:
            shows = run.rank == 0 and self._training.progress.has_board
            showing = pool.submit(self._show, run, prompts[: len(own) * shows], replies, sampling)
            self._training.wait_while(lambda seconds: bool(wait([showing], seconds).not_done))
        showing.result()

    def _show(self, run: Run, prompts: list[Sample], replies: list[Reply], sampling: Sampling) -> None:
        shown: Counter[str] = Counter()
        for prompt, reply in zip(prompts, replies, strict=False):
            for draft in reply.media:
                if shown[draft.modality] == run.options.val_previews:
                    continue
                shown[draft.modality] += 1
                parts = prompt.messages[-1].parts
                request = "".join(part if isinstance(part, str) else f"<{part.modality}>" for part in parts)
                try:
                    media = draft.render(sampling, sampling.seed)
                except Exception as error:  # such as a lack of memory: a picture is not worth a run
                    log.warning(f"no preview of {draft.modality}: {first_line(error)}")
                    continue
                tag = f"{VALIDATION}{draft.modality}-{shown[draft.modality]}"
                self._training.progress.show(tag, run.step, f"{request} → {reply.text}", media)
        if shown:
            self._training.model.rest()


def _case(sample: Sample) -> tuple[Sample, set[str]]:
    """The conversation before its last answer, and the modalities in that answer."""
    turn = max(index for index, message in enumerate(sample.messages) if message.role == "assistant")
    wanted: set[str] = {part.modality for part in sample.messages[turn].parts if isinstance(part, Output)}
    return replace(sample, messages=sample.messages[:turn]), wanted


def _spread(cases: list[tuple[Sample, set[str]]], count: int) -> list[tuple[Sample, set[str]]]:
    """Files are often sorted by kind, so their first rows are no fair sample."""
    return [cases[index] for index in shuffled(len(cases), 0, 0)[:count]]

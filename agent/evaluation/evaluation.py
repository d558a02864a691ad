"""`anytune eval`: a checkpoint's metrics on held-out rows, overall, by modality and by data set."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from anytune.agent.dataloader import BadRows
from anytune.agent.evaluation import scores, uncertainty
from anytune.agent.evaluation.answers import Case, Outcome, generate_answers, max_new_tokens_for
from anytune.agent.evaluation.grounding import Grounding, Swap, grounding_warning, media_keys, swap_media
from anytune.agent.evaluation.losses import DEFAULT_BATCH_SIZE, LossEvaluator, RowLoss
from anytune.agent.normalizers import UNSPACED, deleted_text, load_normalizer
from anytune.agent.objectives.base import MetricSums
from anytune.agent.preflight import checks
from anytune.data.dataset import Dataset
from anytune.data.index import Subset
from anytune.data.problems import Problem
from anytune.data.sample import Message, Sample
from anytune.errors import plural
from anytune.models.protocol import TunableModel
from anytune.options import Modality, Sampling
from anytune.options.commands import Decoding, Evaluating

_ROWS_IN_MEMORY = 4096
_MAX_BATCH_SIZE, _TOKENS_PER_BATCH = 128, 2**15  # for generating


@dataclass
class _Group:
    """The rows of one data set that have the same input and output modalities, and their results by row index."""

    data_set: str
    modality: str
    entries: Subset
    sums: MetricSums = field(default_factory=MetricSums)
    objective_sums: MetricSums = field(default_factory=MetricSums)
    losses: dict[int, RowLoss] = field(default_factory=dict)
    longest: int = 0
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    swaps: dict[Modality, list[Swap]] = field(default_factory=dict)

    def samples(self) -> Iterator[tuple[int, Sample]]:
        for index in sorted(self.losses):
            entry = self.entries[index]
            if isinstance(entry, Sample):
                yield index, entry

    def cases(self, model: TunableModel) -> Iterator[tuple[int, Case]]:
        cases = ((index, Case.of(sample, model)) for index, sample in self.samples())
        return ((index, case) for index, case in cases if case)


class Evaluation:
    """Runs the evaluation when it is constructed. Every rank constructs one, and all get the same metrics."""

    def __init__(
        self,
        evaluator: LossEvaluator,
        data: Dataset,
        options: Evaluating,
        skip_bad_rows: bool,
        for_objective: Callable[[], LossEvaluator | None] = lambda: None,
    ) -> None:
        """`for_objective` is called once `data` has no bad rows, and may return an evaluator of further metrics."""
        self._evaluator, self._options = evaluator, options
        self._model, self._ranks = evaluator.predictor.model, evaluator.predictor.ranks
        self._is_custom = not self._model.generates_replies
        self._normalizer = self._ranks.run_together(lambda: load_normalizer(options.normalize))
        self._skipped: list[Problem] = []
        bad_rows = BadRows(skip_bad_rows, self._ranks, self._skipped.extend)
        data.exclude(data.scan.problems)
        problems, _ = checks.check_rows(self._model, data.entries, self._ranks, evaluator.workers)
        bad_rows.handle([*data.scan.problems.values(), *problems.values()])
        data.exclude(problems)
        objective_evaluator = for_objective()

        self._groups = [group for name, entries in data.by_set() for group in _group_by_modality(name, entries)]
        for group in self._groups:
            group.sums, group.losses, group.longest = evaluator(group.entries, "loss", bad_rows)
            if objective_evaluator:
                group.objective_sums = objective_evaluator(group.entries, "objective", bad_rows).sums
            if options.grounding and not self._is_custom:
                group.swaps = self._swap_media(group)
        if options.generate and not self._is_custom:
            self._generate()

    def _generate(self) -> None:
        model, predictor, options = self._model, self._evaluator.predictor, self._options
        cases = (case for group in self._groups for _, case in group.cases(model))
        allowed = [model.answer_length(Message("assistant", (text,))) for text in options.allowed_answers]
        max_new_tokens = options.max_new_tokens or max_new_tokens_for(model, cases) + max(allowed, default=0)
        sampling = Sampling(max_new_tokens=max_new_tokens, **options.model_dump(include=set(Decoding.model_fields)))
        for group in self._groups:
            # A decoding step reads all weights however few its rows are, so short rows go in larger batches.
            fitting = min(_TOKENS_PER_BATCH // (group.longest + max_new_tokens), _MAX_BATCH_SIZE)
            batch_size = options.batch_size or math.ceil(max(fitting, DEFAULT_BATCH_SIZE) / options.num_beams)
            remaining = group.cases(model)
            for _ in range(0, len(group.losses), _ROWS_IN_MEMORY):
                # Similar lengths go together, because a batch takes as long as its longest reply.
                chunk = dict(sorted(islice(remaining, _ROWS_IN_MEMORY), key=lambda pair: len(pair[1].answer.text)))
                results = generate_answers(predictor, list(chunk.values()), sampling, batch_size)
                group.outcomes.update(zip(chunk, (outcome for outcome, _ in results), strict=True))

    def _swap_media(self, group: _Group) -> dict[Modality, list[Swap]]:
        return {
            modality: swap_media(self._evaluator, group.entries, group.losses, keys, modality)
            for modality, keys in sorted(media_keys(group.entries, group.losses).items())
        }

    def metrics(self) -> dict[str, Any]:
        overall = self._metrics_of(self._groups)
        result: dict[str, Any] = dict(overall)
        for key in ("modality", "data_set"):
            members = defaultdict(list)
            for group in self._groups:
                members[getattr(group, key)].append(group)
            result[f"by_{key}"] = dict.fromkeys(members, overall)
            if len(members) > 1:
                result[f"by_{key}"] = {name: self._metrics_of(groups) for name, groups in members.items()}
        result |= uncertainty.summarize(self._scored(self._groups))
        losses = [loss for group in self._groups for loss in group.losses.values()]
        if len(losses) > 1 and overall["loss"] is not None and not self._model.output_modalities:
            result["intervals"]["loss"] = uncertainty.ratio_interval(*zip(*losses, strict=True))
        return result | {"skipped": [str(problem) for problem in self._skipped], "warnings": list(self._warnings())}

    def _metrics_of(self, groups: Sequence[_Group]) -> dict[str, float | None]:
        sums, objective_sums = MetricSums(), MetricSums()
        for group in groups:
            sums.include(group.sums)
            objective_sums.include(group.objective_sums)
        metrics = {"rows": sum(len(group.losses or group.entries) for group in groups), **sums.metrics(self._ranks)}
        further = objective_sums.metrics(self._ranks)
        metrics |= {
            name: value for name, value in further.items() if name != "accuracy" and not name.startswith("loss")
        }
        if objective_sums.loss_counts():
            metrics["objective_loss"] = further["loss"]
        with_media = bool(self._model.output_modalities)
        metrics |= scores.score(self._scored(groups), self._options.bleu_tokenizer, with_media)
        swaps = [pair for group in groups for pairs in group.swaps.values() for pair in pairs]
        if swaps:
            metrics["grounding"] = Grounding.of(swaps).increase
        return {name: value if math.isfinite(value) else None for name, value in metrics.items()}

    def _scored(self, groups: Sequence[_Group]) -> list[Outcome]:
        return [scores.as_scored(one, self._normalizer) for group in groups for one in group.outcomes.values()]

    def _warnings(self) -> Iterator[str]:
        groups, options = self._groups, self._options
        for modality in sorted({modality for group in groups for modality in group.swaps}):
            warning = grounding_warning([pair for group in groups for pair in group.swaps.get(modality, ())], modality)
            if warning:
                yield warning
        outcomes = [scores.as_scored(outcome, None) for group in groups for outcome in group.outcomes.values()]
        unscored = sum(len(group.losses) for group in groups) - len(outcomes)
        if self._is_custom:
            yield "a custom model gives only the metrics of its forward: no replies and no grounding"
        elif options.generate and unscored:
            yield f"{unscored:,} of the rows end in a tool call or beyond max_length, and count only towards the loss"
        loops = sum(map(scores.is_looping, outcomes))
        if loops and not options.max_repeats:
            yield f"{loops:,} of the replies loop, which more training usually ends; --max_repeats 3 cuts loops short"
        if options.allowed_answers:
            allowed = {unicodedata.normalize("NFC", text).strip() for text in options.allowed_answers}
            others = [outcome.reference for outcome in outcomes if outcome.reference.strip() not in allowed]
            if others:
                yield f"allowed_answers lacks the answer of {plural(len(others), 'row')}, such as {others[0][:60]!r}"
        text = "".join(outcome.reference for outcome in outcomes)
        if len(UNSPACED.findall(text)) > len(text) / 3 and options.bleu_tokenizer not in ("zh", "char"):
            yield "the answers have no spaces between words: read cer and not wer, and give --bleu_tokenizer zh or char"
        if options.normalize:
            deleted = [deleted_text(one.reference) or deleted_text(one.prediction) for one in outcomes]
            examples = list(filter(None, deleted))
            if examples:
                yield (
                    f"--normalize deleted text such as {examples[0][:40]!r} from {plural(len(examples), 'row')}, so "
                    "errors in it are not counted; if it is part of the answer, score without --normalize"
                )

    def predictions(self) -> Iterator[dict[str, Any]]:
        """Yields a record for each row, in the order of the data."""
        rows = [(group.entries.positions[index], group, index) for group in self._groups for index in group.losses]
        for _, group, index in sorted(rows, key=lambda row: row[0]):
            sample, loss = group.entries[index], group.losses[index]
            if not isinstance(sample, Sample):
                continue
            record: dict[str, Any] = {"origin": sample.origin, "id": sample.id, "data_set": group.data_set}
            record |= {"modality": group.modality, "loss": loss.mean if math.isfinite(loss.total) else None}
            case = index in group.outcomes and Case.of(sample, self._model)
            if case:
                outcome = group.outcomes[index]
                record |= scores.record(case, outcome, self._normalizer) | {"finish_reason": outcome.finish_reason}
            yield record


def _group_by_modality(data_set: str, entries: Subset) -> list[_Group]:
    """The groups have names such as image, audio+image, text, or text->video."""
    members = defaultdict(list)
    for index, entry in enumerate(entries):
        name = "text"
        if isinstance(entry, Sample):
            name = "+".join(sorted({item.modality for item in entry.media})) or "text"
            if entry.outputs:
                name += "->" + "+".join(sorted({item.modality for item in entry.outputs}))
        members[name].append(index)
    return [_Group(data_set, name, entries[np.array(indices)]) for name, indices in sorted(members.items())]

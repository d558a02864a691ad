"""Text metrics of generated replies against their references."""

import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from anytune.agent.evaluation.answers import Case, Outcome
from anytune.agent.normalizers import UNSPACED, Normalizer, comparable, remove_symbols_keeping_marks

TEXT_METRICS = ("exact_match", "wer", "cer", "bleu", "chrf", "rouge_l", "looping", "unfinished")
WHEN_ASKED, WHEN_NOT_ASKED, RETRIEVED = "media_when_asked", "no_media_when_not_asked", "retrieved"
REPLY_METRICS = (*TEXT_METRICS, WHEN_ASKED, WHEN_NOT_ASKED, RETRIEVED)
LOWER_IS_BETTER = ("loss", "wer", "cer", "looping", "unfinished")
_REPEATED = re.compile(r"(.{1,400}?)\1{3,}", re.DOTALL)  # four or more times in a row
_MIN_LOOP_CHARACTERS = 16


def as_scored(outcome: Outcome, normalizer: Normalizer | None) -> Outcome:
    reference, prediction = comparable(outcome.reference, outcome.prediction, normalizer)
    return replace(outcome, reference=reference, prediction=prediction)


def score(outcomes: Sequence[Outcome], bleu_tokenizer: str = "13a", with_media: bool = False) -> dict[str, float]:
    """Returns corpus-level metrics. `with_media` adds those of a model that can reply with media."""
    if not outcomes:
        return {}
    # These are slow to import, and most training runs never score a reply.
    import jiwer
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu.metrics import BLEU, CHRF

    references, predictions = [one.reference for one in outcomes], [one.prediction for one in outcomes]
    # jiwer splits at spaces only, so it would take two words with a newline or a tab between them for one.
    spaced = [[" ".join(text.split()) for text in texts] for texts in (references, predictions)]
    rouge = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_rouge_tokens))
    metrics = {
        "exact_match": fmean(map(is_exact, outcomes)),
        "wer": float(jiwer.wer(spaced[0], spaced[1])),
        "cer": float(jiwer.cer(spaced[0], spaced[1])),
        "bleu": BLEU(tokenize=bleu_tokenizer, force=True).corpus_score(predictions, [references]).score,
        "chrf": CHRF().corpus_score(predictions, [references]).score,
        "rouge_l": fmean(rouge.score(one.reference, one.prediction)["rougeL"].fmeasure for one in outcomes),
        "looping": fmean(map(is_looping, outcomes)),
        "unfinished": fmean(one.finish_reason == "length" for one in outcomes),
    }
    media = {
        WHEN_ASKED: [set(one.wanted) <= set(one.generated) for one in outcomes if one.wanted],
        WHEN_NOT_ASKED: [not one.generated for one in outcomes if not one.wanted],
        RETRIEVED: [one.has_retrieved for one in outcomes if one.has_retrieved is not None],
    }
    return metrics | {name: fmean(correct) for name, correct in media.items() if correct and with_media}


def record(case: Case, outcome: Outcome, normalizer: Normalizer | None) -> dict[str, Any]:
    """Returns what the predictions file says about a reply."""
    scored = as_scored(outcome, normalizer)
    files = [str(file) for item in case.prompt.media for file in item.files]
    fields: dict[str, Any] = {"prompt": case.prompt.messages[-1].text, "media": files}
    fields |= {"reference": scored.reference, "prediction": scored.prediction}
    if normalizer or scored.prediction != outcome.prediction:
        fields["reply"] = outcome.prediction
    if outcome.has_retrieved is not None:
        fields[RETRIEVED] = outcome.has_retrieved
    return fields | {"exact_match": is_exact(scored), "looping": is_looping(scored)}


def is_exact(outcome: Outcome) -> bool:
    return outcome.prediction.strip() == outcome.reference.strip()


def is_looping(outcome: Outcome) -> bool:
    """Whether the prediction repeats itself for more than twice as long as the reference does."""
    longest = _longest_loop(outcome.prediction)
    return longest >= _MIN_LOOP_CHARACTERS and longest > 2 * _longest_loop(outcome.reference)


def _longest_loop(text: str) -> int:
    # Indentation and rows of dashes are not loops.
    loops = _REPEATED.finditer(" ".join(text.split()) + " ")
    return max((len(loop[0]) for loop in loops if any(map(str.isalnum, loop[1]))), default=0)


def _rouge_tokens(text: str) -> list[str]:
    """Matches rouge-score's tokenizer on ASCII. That one drops all other letters, so most languages would score 0."""
    return UNSPACED.sub(r" \g<0> ", remove_symbols_keeping_marks(text.lower())).split()

"""Makes a reply and its reference comparable, for metrics and for rewards: what `--normalize` applies."""

import json
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from anytune.errors import AnytuneError, first_line
from anytune.options.commands import Normalization

Normalizer = Callable[[str], str]
# Thai, Lao, Myanmar, Khmer, kana and Han, which are written without spaces.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
# What Whisper's normaliser deletes as an annotation, such as [noise] or (laughs).
_BRACKETED = re.compile(r"[<\[][^>\]]+[>\]]|\([^)]+\)")
_END_OF_REASONING = "</think>"
# transformers has the English normaliser's code, and Whisper's checkpoints have its table of British spellings.
_SPELLINGS = ("openai/whisper-tiny", "normalizer.json")


def comparable(reference: str, prediction: str, normalizer: Normalizer | None) -> tuple[str, str]:
    """Returns the texts to compare. The prediction's reasoning counts only if the reference has some too."""
    reference, prediction = (unicodedata.normalize("NFC", text) for text in (reference, prediction))
    if _END_OF_REASONING in prediction and _END_OF_REASONING not in reference:
        prediction = prediction.rpartition(_END_OF_REASONING)[2].lstrip()
    if normalizer:
        return normalizer(reference), normalizer(prediction)
    return reference, prediction


def load_normalizer(choice: Normalization) -> Normalizer | None:
    """Returns the normaliser that the `normalize` option names. The English one may download a file."""
    if not choice:
        return None
    if choice != "english":
        return normalize
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer  # slow to import
    from transformers.utils import cached_file

    try:
        spellings = json.loads(Path(cached_file(*_SPELLINGS)).read_bytes())
    except (OSError, ValueError) as error:
        raise AnytuneError(
            f"normalize english needs Whisper's table of spellings; run `hf download {' '.join(_SPELLINGS)}` where "
            f"the hub can be reached, and use the same HF_HOME here ({first_line(error)})"
        ) from error
    normalizer = EnglishTextNormalizer(spellings)
    return lambda text: normalizer(text).strip()


def normalize(text: str) -> str:
    """Applies Whisper's basic normaliser: lowercase, and no punctuation, symbols or bracketed text."""
    from transformers.models.whisper.english_normalizer import BasicTextNormalizer  # slow to import

    normalizer = BasicTextNormalizer()
    normalizer.clean = remove_symbols_keeping_marks
    # In a script without spaces, those that punctuation or word segmentation leaves would count as character errors.
    return re.sub(f"(?<={UNSPACED.pattern}) | (?={UNSPACED.pattern})", "", normalizer(text).strip())


def deleted_text(text: str) -> str:
    """Returns what the normalisers delete that may be content: bracketed spans, or a text that has only symbols."""
    if not normalize(text):
        return text.strip()
    return " ".join(_BRACKETED.findall(text))


def remove_symbols_keeping_marks(text: str) -> str:
    """Whisper turns combining marks into spaces, which erases the vowels of Hindi or Thai and splits their words."""
    from transformers.models.whisper.english_normalizer import remove_symbols

    cleaned = [" "]
    for character in unicodedata.normalize("NFKC", text):
        if unicodedata.category(character).startswith("M") and cleaned[-1] != " ":
            cleaned.append(character)
        else:
            cleaned.append(remove_symbols(character))
    return "".join(cleaned)

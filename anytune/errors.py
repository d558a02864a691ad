"""The one error that users are meant to see, and helpers to word it."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

# What other trainers call our options.
_HABITS = {"learning_rate": "lr", "model_name_or_path": "llm", "num_train_epochs": "epochs", "output_dir": "save_path"}


class AnytuneError(Exception):
    """A mistake in options, data or files. The message names the cause; the command line prints it and exits 2."""


def missing_extra(purpose: str, extra: str) -> AnytuneError:
    return AnytuneError(f'{purpose} needs a package that is not installed; run: pip install "anytune[{extra}]"')


def closest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """The known name that `word` is most likely a misspelling of."""
    by_spelling = {_spelling(name): name for name in known}
    matches = get_close_matches(_HABITS.get(_spelling(word), _spelling(word)), by_spelling, n=1, cutoff=cutoff)
    return by_spelling[matches[0]] if matches else None


def _spelling(name: str) -> str:
    return name.lower().lstrip("-").replace("-", "_")


def suggestion(word: str, known: Iterable[str]) -> str:
    """A clause to end a message with, or nothing where no name is close."""
    match = closest(word, known)
    return f"; did you mean {match}?" if match else ""


def listing(heading: str, items: Sequence[str], limit: int = 15) -> str:
    """A heading over an indented list that fits on a screen."""
    lines = [heading, *(f"  {item}" for item in items[:limit])]
    if len(items) > limit:
        lines.append(f"  ... and {len(items) - limit:,} more")
    return "\n".join(lines)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

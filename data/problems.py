"""What can be wrong with a row, and how it is reported."""

from collections import defaultdict
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from anytune.errors import AnytuneError, listing, plural


class Kind(StrEnum):
    DAMAGED = "files that cannot be read to their end"
    MALFORMED = "malformed rows"
    MARKERS = "markers that do not match the media"
    EMPTY = "empty answers"
    MISSING = "missing media"
    UNREADABLE = "unreadable media"
    UNLABELLED = "rows that max_length leaves no label"
    UNFIT = "rows that the model cannot take"


class BadRow(AnytuneError):
    def __init__(self, message: str, kind: Kind = Kind.MALFORMED) -> None:
        super().__init__(message)
        self.kind = kind


class Problem(NamedTuple):
    """It stands in place of a sample, so that a bad row has a position like any other."""

    origin: str
    kind: str
    cause: str

    @classmethod
    def of(cls, origin: str, error: AnytuneError, otherwise: Kind) -> "Problem":
        inner: BaseException | None = error
        while inner is not None and not isinstance(inner, BadRow):
            inner = inner.__cause__
        return cls(origin, inner.kind if inner else otherwise, str(error).removeprefix(f"{origin}: "))

    def __str__(self) -> str:
        return self.cause if self.cause.startswith(self.origin) else f"{self.origin}: {self.cause}"


def grouped(problems: Sequence[Problem], limit: int = 15) -> str:
    lines = defaultdict(list)
    for problem in problems:
        lines[problem.kind].append(str(problem))
    groups = [listing(f"{kind} ({len(lines[kind]):,}):", lines[kind], limit) for kind in Kind if kind in lines]
    hints = ["Paths are relative to the data file, or to --media_root."] * (Kind.MISSING in lines)
    return "\n".join(groups + hints)


def refuse(problems: Sequence[Problem], remedy: str = "") -> None:
    if problems:
        raise AnytuneError(f"the data has {plural(len(problems), 'bad row')}\n{grouped(problems)}\n{remedy}".rstrip())

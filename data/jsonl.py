"""Data files in the canonical JSON Lines form."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from anytune.data.pairs import Pairing, is_pair
from anytune.data.rows import parse_row
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, listing, plural
from anytune.textfile import parse_json, read_lines

T = TypeVar("T")


class _Decimal(float):
    """A number that prints as it was written, so that the answer 1.50 does not become 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _decimal(text: str) -> float:
    number = _Decimal(text)
    number.text = text
    return number


def read_samples(paths: Sequence[Path], media_root: Path | None = None, pairing: Pairing | None = None) -> list[Sample]:
    if media_root is not None and not media_root.is_dir():
        raise AnytuneError(f"media_root is not a folder: {media_root}")

    def parse(row: Any, origin: str, folder: Path) -> list[Sample]:
        try:
            rows = (pairing or Pairing()).conversations(row) if is_pair(row) else [row]
        except AnytuneError as error:
            raise AnytuneError(f"{origin}: {error}") from error
        return [parse_row(each, origin, media_root or folder) for each in rows]

    return read_rows(paths, parse)


def read_rows(paths: Sequence[Path], parse: Callable[[Any, str, Path], list[T]]) -> list[T]:
    """What `parse` makes of every row, its origin and its file's folder, or one error that lists the bad rows."""
    results: list[T] = []
    problems = []
    for path in paths:
        lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
        rows = 0
        for rows, (number, line) in enumerate(lines, 1):
            if rows == 1 and (line.strip() == "{" or line.lstrip().startswith("[")):
                raise AnytuneError(f"{path} is not JSON Lines; write each row as one JSON object on a line of its own")
            try:
                origin = f"{path}:{number}"
                results += parse(_load(line, origin), origin, path.parent)
            except AnytuneError as error:
                problems.append(str(error))
        if not rows:
            raise AnytuneError(f"{path} has no rows")
    refuse_bad_rows(problems)
    return results


def refuse_bad_rows(problems: Sequence[str]) -> None:
    if problems:
        raise AnytuneError(listing(f"the data has {plural(len(problems), 'bad row')}:", problems))


def _load(line: str, origin: str) -> Any:
    try:
        # NaN is how data frames write a missing value.
        return parse_json(line.rstrip(), parse_float=_decimal, parse_constant=lambda _: None)
    except AnytuneError as error:
        raise AnytuneError(f"{origin}: {error}") from error

"""Data files in the canonical JSON Lines form."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anytune.data.rows import parse_row
from anytune.data.sample import Sample
from anytune.errors import AnytuneError, listing, plural
from anytune.textfile import parse_json, read_lines


class _Decimal(float):
    """A number that prints as it was written, so that the answer 1.50 does not become 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _decimal(text: str) -> float:
    number = _Decimal(text)
    number.text = text
    return number


def read_samples(paths: Sequence[Path], media_root: Path | None = None) -> list[Sample]:
    """Every row of the files, or one error that lists the bad rows by file and line."""
    if media_root is not None and not media_root.is_dir():
        raise AnytuneError(f"media_root is not a folder: {media_root}")
    samples, problems = [], []
    for path in paths:
        lines = ((number, line) for number, line in enumerate(read_lines(path), 1) if line.strip())
        rows = 0
        for rows, (number, line) in enumerate(lines, 1):
            if rows == 1 and (line.strip() == "{" or line.lstrip().startswith("[")):
                raise AnytuneError(f"{path} is not JSON Lines; write each row as one JSON object on a line of its own")
            try:
                origin = f"{path}:{number}"
                samples.append(parse_row(_load(line, origin), origin, media_root or path.parent))
            except AnytuneError as error:
                problems.append(str(error))
        if not rows:
            raise AnytuneError(f"{path} has no rows")
    refuse_bad_rows(problems)
    return samples


def refuse_bad_rows(problems: Sequence[str]) -> None:
    if problems:
        raise AnytuneError(listing(f"the data has {plural(len(problems), 'bad row')}:", problems))


def _load(line: str, origin: str) -> Any:
    try:
        # NaN is how data frames write a missing value.
        return parse_json(line.rstrip(), parse_float=_decimal, parse_constant=lambda _: None)
    except AnytuneError as error:
        raise AnytuneError(f"{origin}: {error}") from error

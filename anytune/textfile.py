"""Reading text and JSON as editors save them. Data, config files and manifests all come through here."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anytune.errors import AnytuneError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, or of a UTF-16 or UTF-32 file with a byte order mark."""
    try:
        with path.open("rb") as raw:
            head = raw.read(4)
        encoding = next((name for mark, name in _BYTE_ORDER_MARKS if head.startswith(mark)), "utf-8")
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line or not is_unicode(line):
                    raise AnytuneError(f"{path}:{number}: this is not UTF-8 text; save the file as UTF-8")
                # Files joined with `cat` have a mark at each seam.
                yield line.removeprefix("\ufeff")
    except OSError as error:
        raise AnytuneError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise AnytuneError(f"{path}: this is not whole {encoding} text; save the file as UTF-8") from error


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def is_unicode(text: str) -> bool:
    """False for undecodable bytes and for half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def parse_json(text: str, **settings: Any) -> Any:
    """JSON in which a repeated key is an error, since one of the two values would be lost."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, **settings)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text.strip() else ""
        raise AnytuneError(f"not valid JSON: {error.msg} ({line}column {error.colno})") from error
    except (RecursionError, ValueError) as error:
        raise AnytuneError(f"not usable JSON: {error}") from error


def read_json(path: Path) -> Any:
    text = read_text(path)
    try:
        return parse_json(text)
    except AnytuneError as error:
        raise AnytuneError(f"{path}: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise AnytuneError(f"the key {key!r} is given twice")
        result[key] = value
    return result

"""Messages for the person at the terminal. They go to standard error, so that standard output holds only results."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


class _Stderr:
    """Ctrl-C also ends the reader of a pipe, such as tee, and that must not keep the run from saving."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


_STDERR: Any = _Stderr()


class ConsoleHandler(logging.Handler):
    """Writes above any progress bar. Every rank reaches the same messages, so only the first one prints them."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_first_rank() or record.levelno >= logging.ERROR:
            label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
            tqdm.write(label + record.getMessage(), file=_STDERR)


def progress_bar(total: int | None, description: str, unit: str, **settings: Any) -> tqdm:
    # In a log file every redraw stays, so redraw seldom there.
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(
        file=_STDERR,
        total=total,
        desc=description,
        unit=unit,
        disable=not is_first_rank(),
        dynamic_ncols=True,
        mininterval=interval,
        maxinterval=max(interval, 10.0),
        **settings,
    )


def table(cells: Sequence[Sequence[str]]) -> str:
    """Names in the first column, and figures in the others."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in cells)


log = logging.getLogger("anytune")
log.addHandler(ConsoleHandler())
log.setLevel(logging.INFO)
log.propagate = False

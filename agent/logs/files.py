"""The files in log_path: the metrics, TensorBoard's events, bad rows, generated replies, and each rank's own logs."""

import errno
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from anytune.console import log
from anytune.data.media.generated import GeneratedMedia
from anytune.data.problems import Problem
from anytune.errors import first_line, plural
from anytune.io.background import BackgroundWriter
from anytune.io.paths import LocalPath, StoragePath, os_errors_as

_UPLOAD_SECONDS = 60
_METRICS, _BAD_ROWS, _REPLIES = "metrics.jsonl", "bad_rows.jsonl", "replies.jsonl"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class LogFiles:
    """One rank's log files. If `log_path` is a URL, they are written to a temporary folder and uploaded regularly.

    A full disk never stops the run: each file gets one warning, and goes on once there is room again.
    """

    def __init__(
        self, log_path: StoragePath, rank: int, each_rank: bool, steps_done: int, background: BackgroundWriter
    ) -> None:
        self._log_path, self._background = log_path, background
        self._folder: Path | None = None
        self._temporary: TemporaryDirectory[str] | None = None
        self._uploaded_sizes: dict[str, int] = {}
        self._upload_time = time.monotonic()
        self._bad_origins: set[str] = set()
        self._each_rank, self._rank_file = each_rank, f"rank-{rank}.jsonl"
        self._event_file, self._event_header = "", b""
        self._warned: set[str] = set()
        self._abandoned: set[str] = set()

        with self._preparing("the logs"):
            self._make_folder()
        if rank == 0:
            from anytune.agent.logs import events  # slow to import, and only rank 0 needs it

            with self._preparing(_METRICS):
                self._rewind(_METRICS, steps_done)
            with self._preparing(_BAD_ROWS):
                if (log_path / _BAD_ROWS).is_file():
                    self._bad_origins = {json.loads(line).get("origin") for line in self._rewind(_BAD_ROWS, steps_done)}
            with self._preparing(_REPLIES):
                if (log_path / _REPLIES).is_file():
                    self._rewind(_REPLIES, steps_done)
            self._event_file, self._event_header = events.file_name(), events.header(steps_done + 1)
            self._append_events(b"")
        if each_rank:
            with self._preparing(self._rank_file):
                self._rewind(self._rank_file, steps_done)
            with self._preparing(f"rank-{rank}.log"):
                self._add_log_handler(f"rank-{rank}.log")

    @contextmanager
    def _preparing(self, name: str) -> Iterator[None]:
        """With no room, the run does without the file. Any other failure is a mistake in log_path."""
        with os_errors_as(f"cannot write to log_path {self._log_path}"):
            try:
                yield
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                self._abandoned.add(name)
                self._warn(name, error)

    def _make_folder(self) -> None:
        if isinstance(self._log_path, LocalPath):
            self._log_path.path.mkdir(parents=True, exist_ok=True)
            self._folder = self._log_path.path
        else:
            self._temporary = TemporaryDirectory(prefix="anytune-")
            self._folder = Path(self._temporary.name)

    def _rewind(self, name: str, steps_done: int) -> list[bytes]:
        """Moves the lines of steps that will be repeated to a numbered file, and returns the lines that stay."""
        if not self._folder:
            return []
        file = self._log_path / name
        lines = file.read().splitlines(keepends=True) if file.is_file() else []
        kept = list(takewhile(lambda line: _step_of(line) <= steps_done, lines))
        if len(kept) < len(lines):
            backups = (self._log_path / f"{Path(name).stem}-{number}.jsonl" for number in count(1))
            next(backup for backup in backups if not backup.exists()).write(b"".join(lines[len(kept) :]))
        if self._temporary:
            (self._folder / name).write_bytes(b"".join(kept))
        elif len(kept) < len(lines):
            os.truncate(self._folder / name, sum(map(len, kept)))  # unlike a new copy, this needs no room
        else:
            (self._folder / name).open("ab").close()
        return kept

    def _add_log_handler(self, name: str) -> None:
        for earlier in [handler for handler in log.handlers if handler.name == "rank"]:
            log.removeHandler(earlier)
            earlier.close()
        if self._temporary and (self._log_path / name).is_file():
            (self._log_path / name).download(Path(self._temporary.name) / name)
        self._append(name, b"")
        log.addHandler(_RankLog(partial(self._append, name)))

    def write(self, step: int, metrics: dict[str, float], rank_metrics: dict[str, float]) -> None:
        if self._each_rank:
            self._append_metrics(self._rank_file, step, rank_metrics)
        if self._event_file:
            from anytune.agent.logs import events

            finite = self._append_metrics(_METRICS, step, metrics)
            self._append_events(events.scalars(step, finite))
        if time.monotonic() - self._upload_time > _UPLOAD_SECONDS:
            self.upload()

    def _append_metrics(self, name: str, step: int, metrics: dict[str, float]) -> dict[str, float]:
        """Returns the finite metrics. The others are written as null, because JSON has no NaN."""
        finite = {key: value for key, value in metrics.items() if math.isfinite(value)}
        self._append(name, _json_line({"step": step, **dict.fromkeys(metrics), **finite}))
        return finite

    def _append_events(self, records: bytes) -> None:
        if self._append(self._event_file, self._event_header + records):
            self._event_header = b""

    def _append(self, name: str, content: bytes) -> bool:
        """Appends all of `content` or none, since half a record would hide those after it. Returns which it did."""
        if not self._folder or name in self._abandoned:
            return False
        path, size = self._folder / name, None
        try:
            with path.open("ab") as file:
                size = file.tell()
                file.write(content)
        except OSError as error:
            if size is not None:
                with suppress(OSError):
                    os.truncate(path, size)
            self._warn(name, error)
            return False
        return True

    def _warn(self, name: str, error: OSError) -> None:
        if name not in self._warned:
            self._warned.add(name)  # first, as the warning is itself written to the rank's log
            cause = error.strerror or first_line(error)
            log.warning(f"cannot write {name} to {self._folder or self._log_path}: {cause}; training goes on")

    def list_bad_rows(self, found: Sequence[tuple[int, Problem]]) -> None:
        """Each problem comes with the first step that skipped its row."""
        new = [(step, problem) for step, problem in found if problem.origin not in self._bad_origins]
        if not new:
            return
        self._bad_origins.update(problem.origin for _, problem in new)
        self._append(_BAD_ROWS, b"".join(_json_line({"step": step, **problem._asdict()}) for step, problem in new))

    def list_replies(self, step: int, replies: Sequence[dict[str, object]]) -> None:
        if replies and self._event_file:  # rank 0
            self._append(_REPLIES, b"".join(_json_line({"step": step, **reply}) for reply in replies))

    def count_bad_rows(self) -> None:
        if self._bad_origins:
            log.warning(f"skipped {plural(len(self._bad_origins), 'bad row')}; see {self._log_path / _BAD_ROWS}")

    def show(self, tag: str, step: int, text: str, media: GeneratedMedia) -> None:
        """Adds generated media and their conversation to TensorBoard."""
        from anytune.agent.logs import events

        self._append_events(events.preview(step, tag, text, media))

    def upload(self) -> None:
        self._upload_time = time.monotonic()
        if self._temporary:
            self._background.submit(partial(self._upload_changes, Path(self._temporary.name)))

    def _upload_changes(self, folder: Path) -> None:
        try:
            for file in folder.iterdir():
                # The copy of an abandoned file is incomplete, and must not replace the original.
                if file.name not in self._abandoned and file.stat().st_size != self._uploaded_sizes.get(file.name):
                    content = file.read_bytes()
                    (self._log_path / file.name).write(content)
                    self._uploaded_sizes[file.name] = len(content)
        except OSError as error:
            log.warning(f"cannot upload the logs to {self._log_path}: {error.strerror or first_line(error)}")


class _RankLog(logging.Handler):
    """`logging.FileHandler` would print a traceback for each message that finds the disk full."""

    def __init__(self, append: Callable[[bytes], object]) -> None:
        super().__init__()
        self.name, self._append = "rank", append
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        self._append(f"{self.format(record)}\n".encode(errors="backslashreplace"))


def _json_line(values: dict[str, object]) -> bytes:
    return f"{json.dumps(values)}\n".encode()


def _step_of(line: bytes) -> float:
    with suppress(ValueError, TypeError, KeyError):
        if line.endswith(b"\n"):  # a killed run can leave a partial last line
            return float(json.loads(line)["step"])
    return math.inf

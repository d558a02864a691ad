"""Writing in a thread of its own, so that training does not wait for storage."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from anytune.console import log

_BACKLOG_BYTES = 4 * 2**30


class Background:
    """Does jobs in the order given. After one fails, the rest are dropped, as they may depend on it."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="anytune-writer")
        self._jobs: deque[tuple[Future[None], int]] = deque()
        self._failed = threading.Event()

    def submit(self, job: Callable[[], object], size: int = 0) -> None:
        """`size` is the memory that the job holds. With too much of it waiting, this waits too."""
        while len(waiting := self._waiting()) > 1 and size + sum(held for _, held in waiting) > _BACKLOG_BYTES:
            log.warning("storage is slower than checkpoints are made, so training waits for it; save less often")
            waiting[0][0].exception()
        self._jobs.append((self._thread.submit(self._run, job), size))

    def check(self) -> None:
        """Raises the error of a job that has failed."""
        while self._jobs and self._jobs[0][0].done():
            if error := self._jobs.popleft()[0].exception():
                wait([dropped for dropped, _ in self._jobs])
                self._jobs.clear()
                self._failed.clear()
                raise error

    def is_busy(self, seconds: float | None) -> bool:
        """Whether there are still jobs after waiting that long for them."""
        return bool(wait([job for job, _ in self._jobs], seconds).not_done)

    def _waiting(self) -> list[tuple[Future[None], int]]:
        return [(job, size) for job, size in self._jobs if size and not job.done()]

    def _run(self, job: Callable[[], object]) -> None:
        if self._failed.is_set():
            return
        try:
            job()
        except BaseException:
            self._failed.set()
            raise

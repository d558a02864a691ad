"""Features of frozen encoders, kept on disk across epochs, stages and runs."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from anytune.console import log

# A reader parses a shard's whole header, so shards stay small.
_SHARD_ITEMS = 256
_SHARD_BYTES = 2**27
_DISK_RESERVE = 5 * 2**30


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anytune"


class FeatureCache:
    """A folder of safetensors shards for one encoder with one preprocessing, keyed by the content of media files.

    A shard gets a name of its own and appears whole or not at all, so ranks and runs can share the folder without
    locks. Whatever cannot be read or written counts as a miss, which costs only time.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._shard_of: dict[str, Path] = {}
        self._indexed: set[Path] = set()
        self._listed_at: tuple[int, float] | None = None
        self._unwritten: dict[str, Tensor] = {}
        self._unwritten_bytes = 0
        self._writable = True

    def get(self, key: str) -> Tensor | None:
        if key in self._unwritten:
            return self._unwritten[key]
        if key not in self._shard_of:
            self._index_new_shards()
        with suppress(KeyError, OSError, SafetensorError), safe_open(self._shard_of[key], "pt") as shard:
            return shard.get_tensor(key)
        return None

    def put(self, key: str, features: Tensor) -> None:
        if not self._writable:
            return
        self._unwritten[key] = features.to("cpu", copy=True).contiguous()
        self._unwritten_bytes += features.nbytes
        if len(self._unwritten) >= _SHARD_ITEMS or self._unwritten_bytes >= _SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._unwritten:
            return
        draft = self.folder / f"{uuid.uuid4().hex}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self.folder)
            if disk.free < min(_DISK_RESERVE, disk.total // 10):
                raise OSError("the disk is nearly full")
            save_file(self._unwritten, draft)
            self._index(draft.rename(draft.with_suffix(".safetensors")))
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                draft.unlink()
            self._writable = False
            log.warning(f"cannot cache features in {self.folder} ({error}); media will be encoded in every epoch")
        self._unwritten, self._unwritten_bytes = {}, 0

    def _index_new_shards(self) -> None:
        # A folder's time stamp can lag, above all on a network drive, so it is not trusted for long.
        with suppress(OSError):
            if (state := (self.folder.stat().st_mtime_ns, time.monotonic() // 5)) != self._listed_at:
                self._listed_at = state
                for path in sorted(set(self.folder.glob("*.safetensors")) - self._indexed):
                    self._index(path)

    def _index(self, path: Path) -> None:
        self._indexed.add(path)
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as shard:
            self._shard_of.update(dict.fromkeys(shard.keys(), path))

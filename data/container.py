"""Opening audio and video files with PyAV."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer

from anytune.errors import AnytuneError


@contextmanager
def open_container(path: str | os.PathLike[str], kind: str) -> Iterator[InputContainer]:
    """Whatever goes wrong while decoding becomes an error that names the file."""
    try:
        # Given an open file and no protocols, FFmpeg follows neither a URL nor the entries of a playlist.
        with Path(path).open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            yield container
    except (av.FFmpegError, OSError, AnytuneError) as error:
        raise AnytuneError(f"cannot read the {kind} {path}: {getattr(error, 'strerror', None) or error}") from error

"""Audio files."""

import os
from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from anytune.data.container import open_container
from anytune.errors import AnytuneError


def load_audio(path: str | os.PathLike[str], sample_rate: int) -> NDArray[np.float32]:
    """The sound at `sample_rate`, as the mean of its channels."""
    return _decode(path, sample_rate, mono=True)[0]


def load_channels(path: str | os.PathLike[str]) -> tuple[NDArray[np.float32], int]:
    """samples x channels, and their own rate."""
    return _decode(path, None, mono=False)


def _decode(path: str | os.PathLike[str], sample_rate: int | None, mono: bool) -> tuple[NDArray[np.float32], int]:
    with open_container(path, "audio") as container:
        if not container.streams.audio:
            raise AnytuneError("it has no sound track")
        rate = sample_rate or container.streams.audio[0].sample_rate
        # Packed samples come as one plane whatever the number of channels. None flushes the resampler.
        resampler = av.AudioResampler(format="flt", rate=rate)
        planes = (
            piece.to_ndarray().reshape(piece.samples, -1)
            for frame in chain(container.decode(audio=0), [None])
            for piece in resampler.resample(frame)
        )
        if not (pieces := [plane.mean(axis=1) if mono else plane for plane in planes]):
            raise AnytuneError("it holds no sound")
        waveform = np.concatenate(pieces, dtype=np.float32)
        if not np.isfinite(waveform).all():
            raise AnytuneError("some of its samples are not finite numbers")
        return waveform, rate

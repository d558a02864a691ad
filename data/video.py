"""Video files."""

import os

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from anytune.data.container import open_container
from anytune.errors import AnytuneError


def load_video(path: str | os.PathLike[str], frames: int) -> NDArray[np.uint8]:
    """`frames` RGB frames, evenly spaced in time, as frames x height x width x 3. A short video repeats some."""
    return load_timed_frames(path, frames)[0]


def load_timed_frames(path: str | os.PathLike[str], frames: int) -> tuple[NDArray[np.uint8], list[float]]:
    """The frame on show at the middle of each of `frames` equal spans, and those moments in seconds."""
    if frames < 1:
        raise AnytuneError(f"frames should be at least 1 (got {frames})")
    with open_container(path, "video") as container:
        duration = _duration(container)
    moments = [(index + 0.5) * duration / frames for index in range(frames)]
    with open_container(path, "video") as container:
        shown = _frames_at(container, moments)
        return np.stack([_upright(frame, shown[0].width, shown[0].height) for frame in shown]), moments


def load_all_frames(path: str | os.PathLike[str]) -> tuple[NDArray[np.uint8], float]:
    """The whole video at its mean frame rate, and that rate."""
    with open_container(path, "video") as container:
        frames = sum(bool(packet.size) for packet in container.demux(video=0)) if container.streams.video else 1
    pixels, moments = load_timed_frames(path, max(frames, 1))
    return pixels, 0.5 / moments[0] if moments[0] else 1.0


def _duration(container: InputContainer) -> float:
    """Measured from the packets, which needs no decoding, because headers often lack it."""
    if not container.streams.video:
        raise AnytuneError("it has no video track")
    stream = container.streams.video[0]
    spans = [
        (start, start + (packet.duration or 0))
        for packet in container.demux(stream)
        if (start := packet.dts if packet.pts is None else packet.pts) is not None and not packet.is_discard
    ]
    if not spans or stream.time_base is None:
        raise AnytuneError("it holds no timed frames")
    return float((max(end for _, end in spans) - min(start for start, _ in spans)) * stream.time_base)


def _frames_at(container: InputContainer, moments: list[float]) -> list[av.VideoFrame]:
    shown: list[av.VideoFrame] = []
    first = current = None
    for frame in container.decode(video=0):
        if frame.pts is None:
            raise AnytuneError("its frames have no timestamps; put it in a container such as MP4")
        first = first or frame
        # The allowance keeps a moment that falls on a frame's start from rounding to the frame before.
        while current and len(shown) < len(moments) and moments[len(shown)] + 1e-6 < frame.time - first.time:
            shown.append(current)
        current = frame
        if len(shown) == len(moments):
            break
    if current is None:
        raise AnytuneError("none of its frames can be decoded")
    return shown + [current] * (len(moments) - len(shown))


def _upright(frame: av.VideoFrame, width: int, height: int) -> NDArray[np.uint8]:
    pixels = frame.to_ndarray(format="rgb24", width=width, height=height).astype(np.uint8, copy=False)
    return np.rot90(pixels, round(frame.rotation / 90))

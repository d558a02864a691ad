"""The public loaders, each against what was written."""

import numpy as np
import pytest
from PIL import Image

from anytune import AnytuneError, load_audio, load_image, load_video
from tests.files import tone, write_image, write_video, write_wav


def test_an_image_is_upright(tmp_path):
    upright = Image.open(write_image(tmp_path / "a.png", 0))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "b.png", exif=exif)
    assert np.array_equal(load_image(tmp_path / "b.png"), upright)


@pytest.mark.parametrize(
    ("mode", "colour", "expected"),
    [("RGBA", (9, 9, 9, 0), (255, 255, 255)), ("L", 7, (7, 7, 7)), ("I;16", 100 * 257, (100, 100, 100))],
)
def test_any_image_becomes_rgb(tmp_path, mode, colour, expected):
    Image.new(mode, (2, 2), colour).save(tmp_path / "a.png")
    assert load_image(tmp_path / "a.png").getpixel((0, 0)) == expected


def test_audio_is_resampled_and_its_channels_are_averaged(tmp_path):
    low, high = tone(300, 0.5, 8000), tone(900, 0.5, 8000)
    waveform = load_audio(write_wav(tmp_path / "a.wav", np.stack([low, high], axis=1), 8000), 16000)
    assert (waveform.dtype, waveform.shape) == (np.float32, (8000,))
    np.testing.assert_allclose(waveform[99:-99], ((tone(300, 0.5) + tone(900, 0.5)) / 2)[99:-99], atol=2e-3)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "ffv1"), ("a.mp4", "libx264"), ("a.avi", "mpeg4")])
def test_video_frames_are_evenly_spaced(tmp_path, name, codec):
    frames = load_video(write_video(tmp_path / name, range(0, 240, 20), codec=codec), 4)
    assert (frames.dtype, frames.shape) == (np.uint8, (4, 32, 48, 3))
    np.testing.assert_allclose(frames.mean(axis=(1, 2, 3)), [20, 80, 140, 200], atol=4)


def test_frames_are_spaced_by_time_and_repeat_if_need_be(tmp_path):
    path = write_video(tmp_path / "a.mkv", [10, 20, 30, 40, 50], milliseconds=[0, 10, 20, 30, 900])
    assert load_video(path, 3)[:, 0, 0, 0].tolist() == [40, 40, 40]
    assert load_video(write_video(tmp_path / "b.mkv", [10, 20]), 4)[:, 0, 0, 0].tolist() == [10, 10, 20, 20]


@pytest.mark.parametrize("load", [load_image, lambda path: load_audio(path, 16000), lambda path: load_video(path, 2)])
@pytest.mark.parametrize("content", [None, b"", b"not media at all"])
def test_an_unreadable_file_is_named(tmp_path, load, content):
    if content is not None:
        (tmp_path / "bad").write_bytes(content)
    with pytest.raises(AnytuneError, match=r"cannot read the .*bad"):
        load(tmp_path / "bad")


def test_a_file_of_the_wrong_kind_is_named(tmp_path):
    with pytest.raises(AnytuneError, match="no video track"):
        load_video(write_wav(tmp_path / "a.wav", tone(300, 0.1)), 2)
    with pytest.raises(AnytuneError, match="no sound track"):
        load_audio(write_video(tmp_path / "a.mkv", [0]), 16000)


def test_a_playlist_is_not_followed(tmp_path):
    write_wav(tmp_path / "a.wav", tone(300, 0.1))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(AnytuneError, match="cannot read the audio"):
        load_audio(tmp_path / "list.wav", 16000)

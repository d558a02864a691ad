"""Image files."""

import os

import numpy as np
from PIL import Image, ImageOps

from anytune.errors import AnytuneError, first_line


def load_image(path: str | os.PathLike[str]) -> Image.Image:
    """The picture as a viewer shows it: upright, in RGB, with transparency laid on white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise AnytuneError(f"cannot read the image {path}: {first_line(error)}") from error
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns nearly everything white.
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")

"""Writes small images of each kind, and the pixels that Pillow makes of them, as test data for dataset/images.

Run it from the project's root with the Python of the models environment that install.sh makes.
"""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

FOLDER = Path("dataset/images/testdata")
HEIGHT, WIDTH = 13, 18
SIZES = [(5, 7), (13, 4), (1, 1), (20, 31), (29, 11)]


def picture() -> Image.Image:
    """Has gradients, sharp edges between colours, noise, and an alpha that varies."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    noise = np.random.default_rng(0).integers(0, 40, (HEIGHT, WIDTH))
    channels = [12 * x + noise, 200 * (y > 6) + noise, 215 * ((x + y) % 9 > 4) + noise, 15 * x]
    return Image.fromarray(np.stack(channels, axis=-1).astype(np.uint8))


def main() -> None:
    rgba = picture()
    rgb = rgba.convert("RGB")
    files: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "rgb.png": (rgb, {}),
        "rgba.png": (rgba, {}),
        "gray.png": (rgb.convert("L"), {}),
        "gray-alpha.png": (rgba.convert("LA"), {}),
        "bits.png": (rgb.convert("1"), {}),
        "palette.png": (rgb.quantize(16), {}),
        "palette-alpha.png": (rgb.quantize(16), {"transparency": 3}),
        "444.jpg": (rgb, {"subsampling": "4:4:4"}),
        "422.jpg": (rgb, {"subsampling": "4:2:2"}),
        "420.jpg": (rgb, {"subsampling": "4:2:0"}),
        "progressive.jpg": (rgb, {"progressive": True}),
        "gray.jpg": (rgb.convert("L"), {}),
        "cmyk.jpg": (Image.merge("CMYK", rgba.split()), {}),
    }
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = "camera", orientation
        files[f"orientation-{orientation}.jpg"] = (rgb, {"exif": exif})

    FOLDER.mkdir(exist_ok=True)
    expected: dict[str, Any] = {}
    for name, (image, options) in files.items():
        image.save(FOLDER / name, optimize=True, **options)
        with Image.open(FOLDER / name) as saved:
            expected[name] = np.asarray(ImageOps.exif_transpose(saved).convert("RGB"))
    for height, width in SIZES:
        expected[f"{height}x{width}"] = np.asarray(rgb.resize((width, height), Image.Resampling.BILINEAR))
    np.savez_compressed(FOLDER / "pillow.npz", **expected)


if __name__ == "__main__":
    main()

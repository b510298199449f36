"""Resizes and crops a decoded image by its layout, with the same Pillow calls as transformers."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from puna.models.vision.config import VisionConfig
from puna.models.vision.towers import ResizeMode
from puna.multimodal.layout import ImageLayout, Size

_MAX_INTERMEDIATE_PIXELS = 1 << 25


def make_crops(config: VisionConfig, layout: ImageLayout, image: Image.Image) -> list[NDArray[np.uint8]]:
    """Return the crops of an RGB `image` in the order of their tokens, each of shape (height, width, 3)."""
    if config.tower.resize_mode is ResizeMode.CENTER_CROP:
        return [np.asarray(_crop_center(config, layout, image))]
    for size in layout.resize_steps:
        image = image.resize(size, config.resample)
    if layout.crop_count == 1:
        return [np.asarray(image)]
    pixels = np.asarray(image)
    width, height = layout.crop_size
    tiles = [
        pixels[top : top + height, left : left + width]
        for top in range(0, image.height, height)
        for left in range(0, image.width, width)
    ]
    return [*tiles, np.asarray(image.resize(layout.crop_size, config.resample))]


def _crop_center(config: VisionConfig, layout: ImageLayout, image: Image.Image) -> Image.Image:
    if config.pads_to_square:
        image = _pad_to_square(config, image)
    (resized,) = layout.resize_steps
    left, top = ((length - crop_length) // 2 for length, crop_length in zip(resized, layout.crop_size, strict=True))
    box = left, top, left + layout.crop_size.width, top + layout.crop_size.height
    if resized.width * resized.height <= _MAX_INTERMEDIATE_PIXELS or min(left, top) < 0:
        return image.resize(resized, config.resample).crop(box)
    # Enlarging all of a long, thin image would take gigabytes, so only the crop's source region is resized.
    x_scale = image.width / resized.width
    y_scale = image.height / resized.height
    source_box = (
        box[0] * x_scale,
        box[1] * y_scale,
        min(box[2] * x_scale, image.width),
        min(box[3] * y_scale, image.height),
    )
    return image.resize(layout.crop_size, config.resample, source_box)


def _pad_to_square(config: VisionConfig, image: Image.Image) -> Image.Image:
    reduction = max(image.size) ** 2 / _MAX_INTERMEDIATE_PIXELS
    if reduction > 1:
        image = image.resize(Size(*(max(int(length / reduction**0.5), 1) for length in image.size)), config.resample)
    edge = max(image.size)
    square = Image.new("RGB", (edge, edge), tuple(int(mean * 255) for mean in config.image_mean))
    square.paste(image, ((edge - image.width) // 2, (edge - image.height) // 2))
    return square

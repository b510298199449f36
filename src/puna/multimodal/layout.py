"""Computes the sizes to which an image is resized, and the prompt text that stands for it, as transformers does.

A layout depends only on the image's size, so a prompt's length is known before any pixel is decoded.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from puna.models.vision.config import VisionConfig
from puna.models.vision.towers import ResizeMode

_MAX_TILED_EDGE = 4096  # pixels


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class ImageLayout:
    """The tower encodes `crop_count` crops of `crop_size` separately. Their tokens fill the runs in `parts`."""

    resize_steps: tuple[Size, ...]
    crop_size: Size
    token_grid: Size  # of one crop
    parts: tuple[str | int, ...]  # prompt text, or the length of a run of image tokens
    crop_count: int = 1

    @property
    def tokens_per_crop(self) -> int:
        return self.token_grid.width * self.token_grid.height

    @property
    def token_count(self) -> int:
        return self.crop_count * self.tokens_per_crop


def compute_layout(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    """`max_tokens` lowers the model's own limit on the image's tokens, unless the tower has a fixed input size."""
    return _LAYOUT_FUNCTIONS[config.tower.resize_mode](config, size, max_tokens)


def count_max_crop_tokens(config: VisionConfig, max_tokens: int) -> int:
    """Return the tokens of the largest crop, over all image sizes, to within the rounding of its edges."""
    largest_size = Size(1 << 14, 1 << 14)
    if config.tower.resize_mode is ResizeMode.TOKEN_BUDGET:
        return min(config.soft_token_count, max_tokens)
    return compute_layout(config, largest_size, max_tokens).tokens_per_crop


def _make_layout(config: VisionConfig, crop_size: Size, *resize_steps: Size) -> ImageLayout:
    """Return the layout of one crop, whose tokens are one run."""
    tokens = config.tower.tokens
    grid = Size(crop_size.width // config.token_size, crop_size.height // config.token_size)
    parts = tokens.prefix, grid.width * grid.height, tokens.suffix
    return ImageLayout(resize_steps or (crop_size,), crop_size, grid, parts)


def _lay_out_square(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    return _make_layout(config, Size(config.image_size, config.image_size))


def _lay_out_center_crop(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    edge = config.resized_edge
    if config.pads_to_square:
        size = Size(1, 1)
    resized = Size(*(int(edge * length / min(size)) for length in size))
    return _make_layout(config, Size(config.image_size, config.image_size), resized)


def _lay_out_tiles(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    tile_edge = config.image_size
    tile = _make_layout(config, Size(tile_edge, tile_edge))
    max_tiles_per_side = max(math.isqrt(max(max_tokens // tile.tokens_per_crop - 1, 0)), 1)
    longest_edge = min(config.resized_edge, max_tiles_per_side * tile_edge)
    resized = _scale_longest_edge(size, longest_edge, lambda length: length + length % 2)
    if longest_edge > _MAX_TILED_EDGE:
        resized = _scale_longest_edge(resized, _MAX_TILED_EDGE, lambda length: length)

    def round_up_to_tiles(length: int) -> int:
        return max(-(-length // tile_edge), 1) * tile_edge

    tiled = _scale_longest_edge(resized, round_up_to_tiles(max(resized)), round_up_to_tiles)
    if not config.splits_image or tiled == tile.crop_size:
        return _make_layout(config, tile.crop_size, resized, tile.crop_size)
    column_count, row_count = (length // tile_edge for length in tiled)
    separator = config.tower.tokens.suffix
    parts: list[str | int] = []
    for row in range(1, row_count + 1):
        for column in range(1, column_count + 1):
            parts += f"{separator}<row_{row}_col_{column}>", tile.tokens_per_crop
        parts.append("\n")
    all_parts = (*parts, "\n", *tile.parts)
    return ImageLayout((resized, tiled), tile.crop_size, tile.token_grid, all_parts, column_count * row_count + 1)


def _scale_longest_edge(size: Size, longest_edge: int, round_shorter_edge: Callable[[int], int]) -> Size:
    aspect_ratio = size.width / size.height
    if size.width >= size.height:
        return Size(longest_edge, max(round_shorter_edge(int(longest_edge / aspect_ratio)), 1))
    return Size(max(round_shorter_edge(int(longest_edge * aspect_ratio)), 1), longest_edge)


def _lay_out_pixel_range(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    """Unlike transformers, this accepts an aspect ratio above 200. The shorter edge is then stretched to one token."""
    unit = config.token_size
    max_pixels = min(config.max_pixels, max_tokens * unit**2)
    min_pixels = min(config.min_pixels, max_pixels)
    area = size.width * size.height
    counts = [round(length / unit) for length in size]
    if math.prod(counts) * unit**2 > max_pixels:
        counts = [max(1, math.floor(length / math.sqrt(area / max_pixels) / unit)) for length in size]
    elif math.prod(counts) * unit**2 < min_pixels:
        counts = [math.ceil(length * math.sqrt(min_pixels / area) / unit) for length in size]
    max_count = max(max_pixels // unit**2, 1)
    return _make_layout(config, Size(*(min(count, max_count) * unit for count in counts)))


def _lay_out_token_budget(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    unit = config.token_size
    token_budget = min(config.soft_token_count, max_tokens)
    factor = math.sqrt(token_budget * unit**2 / (size.width * size.height))
    counts = [math.floor(factor * length / unit) for length in size]
    if not all(counts):
        counts = [min(length // min(size), token_budget) for length in size]
    return _make_layout(config, Size(*(count * unit for count in counts)))


def _lay_out_longest_edge(config: VisionConfig, size: Size, max_tokens: int) -> ImageLayout:
    unit = config.token_size
    longest_edge = min(config.resized_edge, math.isqrt(max_tokens) * unit)
    ratio = max(max(size) / longest_edge, 1)
    grid = Size(*(max(-(-math.floor(length / ratio) // unit), 1) for length in size))
    crop_size = Size(grid.width * unit, grid.height * unit)
    rows: tuple[str | int, ...] = (grid.width, "[IMG_BREAK]") * grid.height
    return ImageLayout((crop_size,), crop_size, grid, (*rows[:-1], config.tower.tokens.suffix))


_LAYOUT_FUNCTIONS = {
    ResizeMode.TILES: _lay_out_tiles,
    ResizeMode.SQUARE: _lay_out_square,
    ResizeMode.CENTER_CROP: _lay_out_center_crop,
    ResizeMode.PIXEL_RANGE: _lay_out_pixel_range,
    ResizeMode.TOKEN_BUDGET: _lay_out_token_budget,
    ResizeMode.LONGEST_EDGE: _lay_out_longest_edge,
}

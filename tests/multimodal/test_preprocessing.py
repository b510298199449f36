"""Sizes and pixels against transformers' image processors, and the sizes at which those fail."""

import json
import math
import shutil
from io import BytesIO

import numpy as np
import pytest
from PIL import Image as PillowImage

from puna.checkpoint import open_checkpoint
from puna.checkpoint.projector import build_vision_model
from puna.multimodal.crops import make_crops
from puna.multimodal.layout import Size, compute_layout
from tests.support.vision_models import TOWER_SETTINGS, make_png

SIZES = [
    (5, 5),
    (32, 32),
    (33, 97),
    (200, 7),
    (101, 100),
    (640, 480),
    *np.random.default_rng(0).integers(8, 300, (12, 2)).tolist(),
]


def make_puna_crops(directory, image):
    config = build_vision_model(open_checkpoint(directory)).config
    return np.array(make_crops(config, compute_layout(config, Size(*image.size), 4096), image))


@pytest.mark.parametrize(
    ("name", "class_stem", "changes"),
    [
        ("smolvlm", "Idefics3", {}),
        ("smolvlm", "Idefics3", {"do_image_splitting": False}),
        ("smolvlm", "Idefics3", {"size": {"longest_edge": 75}, "resample": 3}),
        ("gemma3", "Gemma3", {}),
        ("llava", "CLIP", {"size": {"shortest_edge": 37}}),
        ("llava", "Llava", {"do_pad": True}),
        ("mistral3", "Pixtral", {"patch_size": 8}),
        ("qwen3-vl", "Qwen2VL", {}),
        ("gemma4", "Gemma4", {}),
    ],
)
def test_crops_have_the_pixels_of_transformers(name, class_stem, changes, tiny_vision_model, tmp_path):
    import transformers

    directory = shutil.copytree(tiny_vision_model(name).directory, tmp_path / "model")
    config_path = directory / "preprocessor_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    processor_class = getattr(transformers, f"{class_stem}ImageProcessorPil")
    processor = processor_class(**TOWER_SETTINGS[name].image_processor[1] | changes)

    for size in SIZES:
        image = PillowImage.open(BytesIO(make_png(*size)))
        crops = make_puna_crops(directory, image)
        output = processor([image], do_rescale=False, do_normalize=False, return_tensors="np")
        expected = output["pixel_values"]
        if name == "qwen3-vl":
            assert tuple(output["image_grid_thw"][0, 1:] * 4) == crops.shape[1:3], size
            assert expected.sum(dtype=np.float64) == 2 * crops.sum(), size  # each pixel is in two frames
        elif name == "gemma4":
            assert tuple((output["image_position_ids"][0].max(axis=0) + 1) * 4) == crops.shape[2:0:-1], size
            assert expected.sum(dtype=np.float64) == crops.sum(), size
        else:
            np.testing.assert_array_equal(
                crops, np.moveaxis(expected.reshape(-1, *expected.shape[-3:]), 1, 3), str(size)
            )


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "llava", "mistral3", "qwen3-vl", "gemma4"])
@pytest.mark.parametrize("size", [(1, 1), (60_000, 1), (1, 60_000), (40_000, 3)])
def test_extreme_sizes_give_crops_within_the_token_limit(name, size, tiny_vision_model):
    config = build_vision_model(open_checkpoint(tiny_vision_model(name).directory)).config

    layout = compute_layout(config, Size(*size), max_tokens=64)
    crops = make_crops(config, layout, PillowImage.new("RGB", size, (10, 20, 30)))

    assert 1 <= layout.token_count <= 64
    assert layout.token_count == sum(part for part in layout.parts if isinstance(part, int))
    assert [crop.shape for crop in crops] == [(layout.crop_size.height, layout.crop_size.width, 3)] * layout.crop_count
    assert math.prod(layout.crop_size) == layout.tokens_per_crop * config.token_size**2
    assert all((crop == (10, 20, 30)).all() for crop in crops)

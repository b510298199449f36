import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from puna.errors import RequestError
from puna.multimodal.decode import decode_image
from tests.support.images import encode_image

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")


def make_noise(channel_count=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, channel_count), np.uint8))


@pytest.mark.parametrize(
    ("format_name", "mode"),
    [
        *((name, "RGB") for name in FORMATS),
        *(("JPEG", "L"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("PNG", "P"), ("PNG", "1"), ("BMP", "P")),
    ],
)
def test_opaque_image_matches_pillow(format_name, mode):
    data = encode_image(make_noise().convert(mode), format_name)

    np.testing.assert_array_equal(decode_image(data, "image"), Image.open(BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(format_name, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = encode_image(make_noise(), format_name, exif=exif)

    image = decode_image(data, "image")

    assert image.size == ((40, 24) if orientation < 5 else (24, 40))
    np.testing.assert_array_equal(image, ImageOps.exif_transpose(Image.open(BytesIO(data))))


def test_transparency_is_composited_onto_white():
    value, alpha = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    source = Image.fromarray(np.dstack([value, value, value, alpha]))
    expected = Image.alpha_composite(Image.new("RGBA", source.size, "white"), source).convert("RGB")

    for mode in ("RGBA", "LA"):
        np.testing.assert_array_equal(decode_image(encode_image(source.convert(mode), "PNG"), "image"), expected)


@pytest.mark.parametrize("format_name", ["GIF", "PNG"])
def test_transparent_palette_entry_is_white(format_name):
    source = Image.frombytes("P", (2, 1), bytes([0, 1]))
    source.putpalette([0, 0, 0, 200, 0, 0])

    image = decode_image(encode_image(source, format_name, transparency=0), "image")

    assert np.asarray(image).tolist() == [[[255, 255, 255], [200, 0, 0]]]


@pytest.mark.parametrize(
    ("format_name", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "<i4", 65535), ("TIFF", "<f4", 1)],
)
def test_high_bit_depth_is_scaled_not_clipped(format_name, dtype, white):
    source = Image.fromarray((np.array([[0, 0.2, 1]]) * white).astype(dtype))

    image = decode_image(encode_image(source, format_name), "image")

    assert np.asarray(image)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("format_name", FORMATS)
def test_truncated_image_is_rejected(format_name):
    data = encode_image(make_noise(), format_name)

    for length in (17, len(data) // 2):
        with pytest.raises(RequestError, match=rf"^images\[1\]: the {format_name} data is corrupt or truncated"):
            decode_image(data[:length], "images[1]")


def test_unsupported_format_is_rejected():
    with pytest.raises(RequestError, match=r"^image: unsupported format.*PS-Adobe.*JPEG, PNG"):
        decode_image(encode_image(make_noise(), "EPS"), "image")
    with pytest.raises(RequestError, match="the image is empty"):
        decode_image(b"", "image")


@pytest.mark.parametrize(("width", "height"), [(50_000, 50_000), (2_000_000, 1)])
def test_pixel_limit_is_enforced_from_the_header(width, height):
    data = bytearray(encode_image(make_noise(), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))

    with pytest.raises(RequestError, match=rf"{width} x {height} pixels.*67,108,864"):
        decode_image(bytes(data), "image")

"""Decodes an encoded image to upright 8-bit RGB. Every failure is a RequestError that starts with the image's label."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from PIL import (
    BmpImagePlugin,
    ExifTags,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from puna.errors import RequestError

MAX_IMAGE_PIXELS = 8192 * 8192
MAX_IMAGE_EDGE = 1_000_000  # a resize allocates about 50 bytes of filter coefficients for each pixel of an edge

# Pillow's other decoders are never selected: EPS, for one, runs Ghostscript.
_FORMATS = (
    JpegImagePlugin.JpegImageFile.format,
    PngImagePlugin.PngImageFile.format,
    WebPImagePlugin.WebPImageFile.format,
    GifImagePlugin.GifImageFile.format,
    BmpImagePlugin.BmpImageFile.format,
    TiffImagePlugin.TiffImageFile.format,
)
_SIGNATURE_SIZE = 16
_ORIENTATION_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_UINT16_MAX = 65535


def decode_image(data: bytes, label: str) -> Image.Image:
    """Return the first frame as RGB, with its EXIF orientation applied and any transparency composited onto white."""
    image = open_image(data, label)
    with _translate_decoder_errors(label, image.format):
        image.load()
        return normalize_image(image)


def open_image(data: bytes, label: str) -> Image.Image:
    """Parse only the header, and validate the format and the pixel count."""
    for name in _FORMATS:
        # `Image.open` would apply Pillow's process-wide pixel limit, and hide which format has a corrupt header.
        factory, matches_signature = Image.OPEN[str(name)]
        if matches_signature and matches_signature(data[:_SIGNATURE_SIZE]):
            with _translate_decoder_errors(label, name):
                image = factory(BytesIO(data), "")
            validate_image_size(image.size, label)
            return image
    cause = f"unsupported format (the data starts with {data[:12]!r})" if data else "the image is empty"
    raise RequestError(f"{label}: {cause}. Send a JPEG, PNG, WebP, GIF, BMP or TIFF image.")


def validate_image_size(size: tuple[int, int], label: str) -> None:
    width, height = size
    if not 0 < width * height <= MAX_IMAGE_PIXELS or max(size) > MAX_IMAGE_EDGE:
        raise RequestError(
            f"{label}: the image has {width} x {height} pixels; expected 1 to {MAX_IMAGE_PIXELS:,} in total, and at "
            f"most {MAX_IMAGE_EDGE:,} on an edge. Resize it."
        )


def estimate_decoding_bytes(image: Image.Image) -> int:
    """Return the peak memory of `decode_image`, from a header. Each converted or rotated copy takes 4 bytes a pixel."""
    copy_count = 2 if image.format == "JPEG" else 3
    return 4 * copy_count * image.width * image.height


def normalize_image(image: Image.Image) -> Image.Image:
    """Return a loaded image of any mode as upright RGB. `image` is not modified, but may be returned."""
    transpose = _ORIENTATION_TRANSPOSES.get(_read_orientation(image))
    rgb_image = _convert_to_rgb(image)
    return rgb_image if transpose is None else rgb_image.transpose(transpose)


@contextmanager
def _translate_decoder_errors(label: str, format_name: str | None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise a dozen unrelated types
        raise RequestError(
            f"{label}: the {format_name} data is corrupt or truncated ({error}). Export the image again."
        ) from error


def _read_orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers also display an image whose EXIF block is invalid
        return 1


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _reduce_bit_depth(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba_image = image if image.mode == "RGBA" else image.convert("RGBA")
    background = Image.new("RGB", image.size, "white")
    background.paste(rgba_image, mask=rgba_image)
    return background


def _reduce_bit_depth(image: Image.Image) -> Image.Image:
    """Scale 16-bit, 32-bit or float greyscale to 8 bits. `convert` would clip it at 255, and so make it white."""
    import numpy as np

    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    is_transparent = values == image.info["transparency"] if "transparency" in image.info else None
    if image.mode.startswith("I;16"):
        low, high = 0.0, float(_UINT16_MAX)
    else:
        # These modes have no fixed range: use the smallest conventional one that contains the data.
        low = min(float(values.min()), 0.0)
        maximum = float(values.max())
        high = next((limit for limit in (1, 255, _UINT16_MAX) if maximum <= limit), maximum)
    values -= low
    values *= 255 / (high - low)
    if is_transparent is not None:
        values[is_transparent] = 255
    return Image.fromarray(values.round().astype(np.uint8))

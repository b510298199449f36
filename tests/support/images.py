"""Small encoded images for tests."""

from base64 import b64encode
from io import BytesIO

from PIL import Image, ImageDraw, ImageFont


def encode_image(image, format_name="PNG", **options):
    buffer = BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def make_solid_png(color, size=(8, 8)):
    return encode_image(Image.new("RGB", size, color))


def draw_sign(text, size=(512, 256)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, "black", ImageFont.load_default(size[1] // 3), "mm")
    return image


def to_base64(data):
    return b64encode(data).decode()


def to_data_url(data):
    return f"data:image/png;base64,{to_base64(data)}"

"""Each interface converts its form of an image to the same `Message`."""

from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image as PillowImage

from puna.api.arguments import build_chat_request, build_request
from puna.cli.image_paths import attach_images
from puna.errors import PunaError, RequestError
from puna.message_parts import (
    decode_image_string,
    insert_images,
    insert_numbered_images,
    merge_parts,
    serialize_message,
)
from puna.protocol import Image, Message
from puna.server.api.anthropic import input_blocks
from puna.server.api.ollama import inference
from puna.server.api.openai import chat, responses_input
from puna.server.schemas.parsing import convert_body
from tests.support.images import make_solid_png, to_base64, to_data_url

RED = make_solid_png("red")
BLUE = make_solid_png("blue")
EXPECTED = Message("user", "Is like ?", images=(Image(RED, 3), Image(BLUE, 8)))
VISION_MODEL = SimpleNamespace(name="vision", accepts_images=True)


def build_parts(text_type, build_image_part):
    parts = ["Is ", RED, "like ", BLUE, "?"]
    return [{"type": text_type, "text": part} if isinstance(part, str) else build_image_part(part) for part in parts]


OPENAI_PARTS = build_parts("text", lambda data: {"type": "image_url", "image_url": {"url": to_data_url(data)}})
RESPONSES_PARTS = build_parts("input_text", lambda data: {"type": "input_image", "image_url": to_data_url(data)})
ANTHROPIC_PARTS = build_parts(
    "text", lambda data: {"type": "image", "source": {"type": "base64", "data": to_base64(data)}}
)


def test_each_api_keeps_the_order_of_text_and_images():
    ollama = {"role": "user", "content": "Is [img]like [img]?", "images": [to_base64(RED), to_base64(BLUE)]}

    assert convert_body(ollama, inference.InputMessage).to_message(0) == EXPECTED
    assert serialize_message(EXPECTED) == ollama
    assert convert_body({"role": "user", "content": OPENAI_PARTS}, chat.InputMessage).to_message(0) == EXPECTED
    assert convert_body({"content": RESPONSES_PARTS}, responses_input.InputItem).to_message(0) == EXPECTED
    anthropic = convert_body({"role": "user", "content": ANTHROPIC_PARTS}, input_blocks.InputMessage)
    assert list(anthropic.to_messages(0)) == [EXPECTED]
    for parts in (OPENAI_PARTS, ["Is ", RED, "like ", {"type": "image", "image": BLUE}, "?"]):
        assert build_chat_request([{"role": "user", "content": parts}], {}).messages == (EXPECTED,)
    assert build_chat_request([EXPECTED], {}).messages == (EXPECTED,)


def test_tool_results_keep_their_images():
    expected = Message("tool", EXPECTED.content, tool_call_id="a", images=EXPECTED.images)
    block = {"type": "tool_result", "tool_use_id": "a", "content": ANTHROPIC_PARTS}
    item = {"type": "function_call_output", "call_id": "a", "output": RESPONSES_PARTS}

    def convert_block(block):
        return next(convert_body({"role": "user", "content": [block]}, input_blocks.InputMessage).to_messages(0))

    assert convert_block(block) == expected
    assert convert_body(item, responses_input.InputItem).to_message(0) == expected
    assert serialize_message(convert_block(block | {"is_error": True}))["content"] == "Error: Is [img]like [img]?"


def test_unmarked_images_come_first_and_extra_markers_stay_text():
    assert merge_parts(insert_images("a[img]b", [RED, BLUE])) == ("ab", (Image(BLUE, 0), Image(RED, 1)))
    assert merge_parts(insert_images("a[img]b[img]", [RED])) == ("ab[img]", (Image(RED, 1),))
    assert merge_parts(insert_numbered_images("a[img]b[img-0]", [])) == ("a[img]b[img-0]", ())
    assert merge_parts(insert_numbered_images("a[img-1]b[img-0]", [RED, BLUE])) == (
        "ab",
        (Image(BLUE, 1), Image(RED, 2)),
    )


def test_base64_variants_decode():
    data = bytes(range(256))
    text = to_base64(data)

    for variant in (text.rstrip("="), text.replace("+", "-").replace("/", "_"), f"{text[:76]}\r\n{text[76:]}\n"):
        assert decode_image_string(variant, "image") == data


def test_python_accepts_a_path_bytes_and_a_pillow_image(tmp_path):
    path = tmp_path / "red.png"
    path.write_bytes(RED)

    request = build_request({"images": [path, str(path), RED, PillowImage.open(path)]}, prompt="Hi")
    conversation = build_chat_request([{"role": "user", "content": "Hi", "images": [BLUE]}], {"images": path})

    assert request.images[:3] == (Image(RED),) * 3
    np.testing.assert_array_equal(PillowImage.open(BytesIO(request.images[3].data)), PillowImage.open(path))
    assert conversation.messages == (Message("user", "Hi", images=(Image(RED), Image(BLUE))),)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.png", r"missing.png\): cannot read it: No such file"),
        (".", "not a regular file"),
        (b"text", "unsupported format"),
        ("http://localhost/a.png", "fetches no URL"),
        (7, "has the type int"),
    ],
)
def test_python_names_a_bad_image(source, message):
    with pytest.raises(PunaError, match=rf"^`messages\[0\].images\[1\]`.*{message}"):
        build_chat_request([{"role": "user", "content": "Hi", "images": [RED, source]}], {})


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "red.png").write_bytes(RED)
    (tmp_path / "my (new) red.PNG").write_bytes(BLUE)
    (tmp_path / "text.png").write_text("text")
    return tmp_path


@pytest.mark.parametrize(
    ("prompt", "expected_text", "expected_images"),
    [
        ("What does this say? ./red.png", "What does this say?", [RED]),
        ("What is in ~/red.png?", "What is in?", [RED]),
        ("red.png", "", [RED]),
        ("Compare {0}/red.png and '{0}/my (new) red.PNG' now", "Compare and now", [RED, BLUE]),
        (r"Read {0}/my\ \(new\)\ red.PNG", "Read", [BLUE]),
        ("Read ./my (new) red.PNG\nand reply", "Read\nand reply", [BLUE]),
        ("Read file://{0}/my%20(new)%20red.PNG", "Read", [BLUE]),
        ("Rename `red.png` to other.png or red.png.bak", "Rename `red.png` to other.png or red.png.bak", []),
    ],
)
def test_paths_in_a_prompt_become_images(image_directory, capsys, prompt, expected_text, expected_images):
    text, images = attach_images(prompt.format(image_directory), VISION_MODEL)

    assert (text, [image.data for image in images]) == (expected_text, expected_images)
    assert capsys.readouterr().err == ""


def test_a_path_that_is_not_attached_is_reported(image_directory, capsys):
    assert attach_images("Read ./typo.png", VISION_MODEL) == ("Read ./typo.png", ())
    assert "./typo.png: no such file" in capsys.readouterr().err
    assert attach_images("Read ./red.png", SimpleNamespace(name="text", accepts_images=False)) == ("Read ./red.png", ())
    assert "text does not accept images" in capsys.readouterr().err
    with pytest.raises(RequestError, match=r"^\./text\.png: unsupported format"):
        attach_images("Read ./text.png", VISION_MODEL)

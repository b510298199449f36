"""Images through every interface, on SmolVLM-256M's real weights, with one tile for each image."""

import json
import re
import subprocess

import ollama
import openai
import pytest

import puna
from puna.backends.interface import RunnerOptions
from puna.checkpoint import open_checkpoint
from puna.engine.vision.encoder import VisionEncoder
from puna.engine.vision.processor import create_image_processor
from puna.errors import OutOfMemoryError
from tests.support.images import draw_sign, encode_image, make_solid_png, to_base64, to_data_url
from tests.support.model_store import add_model
from tests.support.processes import PUNA_COMMAND
from tests.support.server import run_server
from tests.support.tiny import write_tiny_directory

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What does this say?"
WORD = "EXIT"
SIGN = encode_image(draw_sign(WORD))
OPTIONS = {"temperature": 0, "num_predict": 12}
ANTHROPIC_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": to_base64(SIGN)}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory, download_hub_model):
    directory = tmp_path_factory.mktemp("images")
    (directory / "sign.png").write_bytes(SIGN)
    add_model(directory / "store", "vision", download_hub_model(REPOSITORY))
    add_model(directory / "store", "text", write_tiny_directory(directory / "tiny"))
    return directory


@pytest.fixture(scope="module")
def vision_server(directory):
    with run_server(directory, PUNA_MAX_IMAGE_TOKENS=64, PUNA_THREADS=2) as server:
        yield server
    assert "Traceback" not in server.log


def run_puna(server, directory, *arguments):
    options = {"env": server.environment, "cwd": directory, "stdin": subprocess.DEVNULL}
    return subprocess.run([*PUNA_COMMAND, *arguments], capture_output=True, text=True, **options)


def test_ollama_routes_read_a_sign(vision_server, directory):
    client = ollama.Client(vision_server.url, trust_env=False)

    generated = client.generate("vision", QUESTION, images=[SIGN], options=OPTIONS)
    chatted = client.chat("vision", [{"role": "user", "content": QUESTION, "images": [SIGN]}], options=OPTIONS)
    printed = run_puna(vision_server, directory, "run", "vision", f"{QUESTION} ./sign.png", "--temperature=0")

    assert WORD in generated.response.upper()
    assert chatted.message.content == generated.response
    assert printed.stdout.startswith(generated.response)
    assert "vision" in client.show("vision").capabilities


def test_openai_routes_read_a_sign_and_a_stored_response_keeps_it(vision_server):
    parts = [{"type": "image_url", "image_url": {"url": to_data_url(SIGN)}}, {"type": "text", "text": QUESTION}]
    items = [{"type": "input_image", "image_url": to_data_url(SIGN)}, {"type": "input_text", "text": QUESTION}]
    settings = {"model": "vision", "temperature": 0}

    with openai.OpenAI(base_url=f"{vision_server.url}/v1", api_key="unused", max_retries=0) as client:
        completion = client.chat.completions.create(messages=[{"role": "user", "content": parts}], **settings)
        first = client.responses.create(input=[{"role": "user", "content": items}], **settings)
        second = client.responses.create(input="Why?", previous_response_id=first.id, max_output_tokens=1, **settings)

    assert WORD in completion.choices[0].message.content.upper()
    assert first.output_text == completion.choices[0].message.content
    assert second.usage.input_tokens_details.cached_tokens > 64


def test_anthropic_reads_a_sign_in_a_message_and_in_a_tool_result(vision_server):
    question = {"type": "text", "text": QUESTION}
    direct = [{"role": "user", "content": [ANTHROPIC_IMAGE, question]}]
    tool_result = {"type": "tool_result", "tool_use_id": "a", "content": [ANTHROPIC_IMAGE]}
    with_tool = [
        {"role": "user", "content": "Take a photo."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "camera", "input": {}}]},
        {"role": "user", "content": [tool_result, question]},
    ]

    for messages in (direct, with_tool):
        response = vision_server.post("/v1/messages", model="vision", messages=messages, max_tokens=20, temperature=0)
        count = vision_server.post("/v1/messages/count_tokens", model="vision", messages=messages)["input_tokens"]

        assert WORD in response["content"][0]["text"].upper()
        assert count == response["usage"]["input_tokens"] + response["usage"]["cache_read_input_tokens"] > 64


def test_a_stored_message_keeps_its_image(vision_server):
    messages = [{"role": "user", "content": "Look: [img]", "images": [to_base64(SIGN)]}]
    vision_server.post("/api/create", model="saved", messages=messages, stream=False, trial=False, **{"from": "vision"})

    counts = [
        vision_server.post("/v1/messages/count_tokens", model=name, messages=[{"role": "user", "content": "Hi"}])
        for name in ("saved", "vision")
    ]

    assert vision_server.post("/api/show", model="saved")["messages"] == messages
    assert counts[0]["input_tokens"] > counts[1]["input_tokens"] + 64


def test_batch_reads_paths_relative_to_its_input(vision_server, directory, tmp_path):
    lines = [{"prompt": QUESTION, "images": [name]} for name in ("sign.png", "missing.png")]
    (directory / "input.jsonl").write_text("\n".join(map(json.dumps, lines)))

    run_puna(vision_server, tmp_path, "batch", "vision", directory / "input.jsonl", "out.jsonl", "--temperature=0")

    found, missing = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert WORD in found["content"].upper()
    assert "(missing.png): cannot read it" in missing["error"]["message"]


def test_python_reads_a_pillow_image(directory, monkeypatch):
    monkeypatch.setenv("PUNA_MODELS", str(directory / "store"))
    monkeypatch.setenv("PUNA_MAX_IMAGE_TOKENS", "64")

    with puna.load("vision") as model:
        assert "OPEN" in model.chat(QUESTION, images=[draw_sign("OPEN")], **OPTIONS).content.upper()


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("{server}/api/version", r"`messages\[0\].content\[1\].image_url` is not a base64 data URL"),
        ("file://{directory}/sign.png", "fetches no URL"),
        ("{directory}/sign.png", "opens no path"),
        (to_data_url(b"%PDF-1.7"), "image 2 of 2: unsupported format"),
        (to_data_url(SIGN[:-200]), "image 2.*the PNG data is corrupt or truncated"),
    ],
    ids=["url", "file-url", "path", "format", "truncated"],
)
def test_a_bad_image_is_rejected_by_name(vision_server, directory, url, message):
    urls = [to_data_url(SIGN), url.format(server=vision_server.url, directory=directory)]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = {"model": "vision", "stream": True, "messages": [{"role": "user", "content": content}]}

    response = vision_server.http.post("/v1/chat/completions", json=body)

    assert response.status_code == 400
    assert re.search(message, response.json()["error"]["message"])


def test_an_image_is_not_decoded_beyond_the_memory_budget(download_hub_model):
    checkpoint = open_checkpoint(download_hub_model(REPOSITORY))
    encoder = VisionEncoder(RunnerOptions(cache_bytes=0), "cpu", lambda byte_count: byte_count < 10**7)
    processor = create_image_processor(checkpoint, "vision", encoder)

    assert processor.read_image(puna.Image(SIGN), "image 1", "").layout.token_count
    with pytest.raises(OutOfMemoryError, match="image 2: decoding it needs"):
        processor.read_image(puna.Image(make_solid_png("red", (2000, 2000))), "image 2", "")


def test_images_are_never_dropped(vision_server):
    image = to_base64(make_solid_png("red"))

    def get_error(path, **body):
        response = vision_server.http.post(path, json=body)
        assert response.status_code == 400
        return response.text

    assert re.search("does not support images.*create", get_error("/api/generate", model="text", images=[image]))
    assert "`images`" in get_error("/api/chat", model="vision", messages=[{"content": "Hi"}], images=[image])
    assert "limit is 512" in get_error("/api/generate", model="vision", images=[image] * 513)

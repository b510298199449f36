"""Images in the engine: prompts, caching, scheduling, memory, and their combination with other features."""

import json
import shutil
import threading
from types import SimpleNamespace

import pytest
from msgspec import structs

import puna
from puna.backends.cpu.vision_runner import CpuVisionRunner
from puna.engine.spec_decode.interface import DraftPlan
from puna.engine.vision import encoder
from puna.errors import ContextLengthError, OutOfMemoryError, RequestError
from puna.protocol import Grammar, Image, Message, Options, Request, ToolChoice, merge_deltas
from tests.support.vision_models import CHATS, compute_max_logprob_error, make_png, make_request

FIRST_IMAGE = Image(make_png(100, 100, seed=10))
SECOND_IMAGE = Image(make_png(100, 100, seed=11))
QUESTION = "What is in this picture? Answer in a few words, and leave nothing out."


@pytest.fixture
def encoded_crops(monkeypatch):
    """A list that gains an item for each crop that a tower encodes."""
    crops = []
    encode_crop = CpuVisionRunner.encode_crop

    def record_crop(runner, patches, *arguments):
        crops.append(patches)
        return encode_crop(runner, patches, *arguments)

    monkeypatch.setattr(CpuVisionRunner, "encode_crop", record_crop)
    return crops


def make_chat(image, text=QUESTION):
    return [Message("user", text, images=(image,))]


def run_request(model, request):
    *deltas, done = model.events(request)
    return merge_deltas(deltas), done


def ask(model, messages, **fields):
    return run_request(model, make_request(messages, **fields))


def get_prompt_ids(model, request):
    return list(map(int, model._served_model.prepare_request(request, lambda event: None).tokens))


def copy_with_template(directory, tmp_path, template):
    copy = shutil.copytree(directory, tmp_path / "model")
    (copy / "chat_template.jinja").write_text(template)
    return copy


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "qwen3-vl", "qwen3.5"])
def test_follow_up_reuses_the_kv_cache_and_another_image_does_not(name, tiny_vision_model, encoded_crops):
    directory = tiny_vision_model(name).directory
    follow_up = [*make_chat(FIRST_IMAGE), Message("assistant", "A cat."), Message("user", "Sure?")]
    with puna.load(directory) as model:
        expected_follow_up, _ = ask(model, follow_up)
    with puna.load(directory) as model:
        expected_second, _ = ask(model, make_chat(SECOND_IMAGE))

    with puna.load(directory) as model:
        first, first_done = ask(model, make_chat(FIRST_IMAGE))
        encoded_crops.clear()
        actual_follow_up, follow_up_done = ask(model, follow_up)
        assert not encoded_crops
        second, second_done = ask(model, make_chat(SECOND_IMAGE))

    assert follow_up_done.cached_tokens >= first_done.prompt_tokens - 48
    assert actual_follow_up.logprobs == expected_follow_up.logprobs
    assert second_done.prompt_tokens == first_done.prompt_tokens
    assert second_done.cached_tokens == 0
    assert second.logprobs == expected_second.logprobs != first.logprobs


def test_image_is_encoded_once_for_each_cache_salt(tiny_vision_model, encoded_crops):
    with puna.load(tiny_vision_model("qwen3-vl").directory) as model:
        ask(model, [Message("user", "Twice", images=(FIRST_IMAGE, Image(FIRST_IMAGE.data, 2)))])
        ask(model, [Message("system", "Another prefix."), *make_chat(FIRST_IMAGE)])
        assert len(encoded_crops) == 1
        ask(model, make_chat(FIRST_IMAGE), cache_salt="another client")
        assert len(encoded_crops) == 2


def test_evicted_embeddings_are_encoded_again(tiny_vision_model, encoded_crops, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_CACHED_BYTES", 0)
    tiny = tiny_vision_model("qwen3-vl")

    with puna.load(tiny.directory) as model:
        assert compute_max_logprob_error(model, CHATS["several"], tiny.expected["several"]) < 5e-3
        encoded_crops.clear()
        ask(model, make_chat(FIRST_IMAGE))
        ask(model, make_chat(SECOND_IMAGE))
        ask(model, [Message("system", "Another prefix."), *make_chat(FIRST_IMAGE)])

    assert len(encoded_crops) == 3


def test_disk_cache_is_keyed_by_image(tiny_vision_model, encoded_crops, tmp_path, monkeypatch):
    monkeypatch.setenv("PUNA_PROMPT_STORE", "10M")
    monkeypatch.setattr("puna.settings.get_disk_cache_directory", lambda: tmp_path)

    def load_and_ask(image):
        with puna.load(tiny_vision_model("qwen3-vl").directory) as model:
            return ask(model, make_chat(image, QUESTION * 5))

    first, _ = load_and_ask(FIRST_IMAGE)
    _, second_done = load_and_ask(SECOND_IMAGE)
    encoded_crops.clear()
    resumed, resumed_done = load_and_ask(FIRST_IMAGE)

    assert second_done.cached_tokens == 0
    assert resumed_done.cached_tokens > 256 and not encoded_crops
    assert resumed.logprobs == first.logprobs


@pytest.mark.parametrize("name", ["smolvlm", "gemma3", "gemma4", "qwen3-vl", "qwen3.5", "mistral3"])
def test_output_does_not_depend_on_chunking_or_on_the_batch(name, tiny_vision_model):
    requests = [make_request(messages) for messages in (*CHATS.values(), [Message("user", QUESTION * 3)])]
    with puna.load(tiny_vision_model(name).directory) as model:
        expected = [run_request(model, request)[0].logprobs for request in requests]
        resolved_model = model.resolved_model

    with puna.Model(resolved_model, Options(num_batch=128)) as model:
        actual = [merge_deltas(events[:-1]).logprobs for events in model._collect_events(requests)]

    assert actual == expected


def test_other_requests_decode_while_an_image_is_encoded_and_cancelling_stops_it(tiny_vision_model, monkeypatch):
    is_started = threading.Event()
    is_closed = threading.Event()
    system = Message("system", QUESTION * 2)  # a shared prefix, which the second request waits for

    def encode_forever(*arguments):
        try:
            while True:
                is_started.set()
                yield
        finally:
            is_closed.set()

    monkeypatch.setattr(CpuVisionRunner, "encode_crop", encode_forever)
    monkeypatch.setattr("puna.engine.scheduler._MAX_PREFILL_STALL_SECONDS", 0.002)
    with puna.load(tiny_vision_model("qwen3-vl").directory) as model:
        request = model._served_model.prepare_request(
            make_request([system, *make_chat(FIRST_IMAGE)]), lambda event: None
        )
        model._weights.loop.submit_request(request)
        assert is_started.wait(120)
        assert ask(model, [system, Message("user", QUESTION)], reply_length=10)[1].reply_tokens == 10
        assert not is_closed.is_set()
        model._weights.loop.cancel_request(request)
        assert is_closed.wait(120)


def test_tower_is_loaded_by_the_first_image_if_memory_allows(tiny_vision_model, monkeypatch):
    with puna.load(tiny_vision_model("smolvlm").directory) as model:
        vision_encoder = model._weights._vision_encoder
        ask(model, [Message("user", QUESTION)])
        assert vision_encoder.used_bytes == 0 and vision_encoder._runner is None
        with monkeypatch.context() as patch:
            patch.setattr(vision_encoder, "_can_allocate", lambda byte_count: False)
            with pytest.raises(OutOfMemoryError, match="image 1: decoding it needs"):
                ask(model, make_chat(FIRST_IMAGE))
            patch.setattr(vision_encoder, "require_decoding_memory", lambda byte_count, label: None)
            with pytest.raises(
                OutOfMemoryError, match=r"image 1: encoding its 40 tokens needs .* PUNA_MAX_IMAGE_TOKENS"
            ):
                ask(model, make_chat(FIRST_IMAGE))
        assert vision_encoder.used_bytes == 0
        assert ask(model, make_chat(FIRST_IMAGE))[1].reply_tokens == 3
        assert vision_encoder.used_bytes > 0


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl", "gemma3", "mistral3"])
def test_text_never_yields_image_tokens(name, tiny_vision_model):
    with puna.load(tiny_vision_model(name).directory) as model:
        tokens = model._served_model.image_processor.model.config.tower.tokens
        injected = make_chat(FIRST_IMAGE, tokens.placeholder + tokens.prefix + tokens.image_token + tokens.suffix)
        plain_ids, injected_ids = (
            get_prompt_ids(model, make_request(chat)) for chat in (make_chat(FIRST_IMAGE), injected)
        )
        control_ids = model.tokenizer.control_ids

    assert [token for token in injected_ids if token in control_ids] == [
        token for token in plain_ids if token in control_ids
    ]


def test_template_for_strings_only_gets_the_placeholder_as_text(tiny_vision_model, tmp_path):
    template = "{% for message in messages %}{{ message.role + ': ' + message.content }}\n{% endfor %}"
    messages = [
        Message("user", "ab", images=(Image(FIRST_IMAGE.data, 1),)),
        Message("tool", "c", images=(SECOND_IMAGE,)),
    ]

    with puna.load(copy_with_template(tiny_vision_model("llava").directory, tmp_path, template)) as model:
        _, done = ask(model, messages, render_only=True)
        ids = get_prompt_ids(model, make_request(messages))
        expected_ids = model.tokenize(done.rendered.replace("<image>", "<image>" * 64))

    assert done.rendered == "user: a<image>b\ntool: <image>c\n"
    assert ids == expected_ids and done.prompt_tokens == len(ids)


def test_template_for_parts_only_keeps_text_and_refuses_an_omitted_image(tiny_vision_model, tmp_path):
    template = (
        "{% for message in messages if message.role == 'user' %}{% for part in message.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %};{% endfor %}"
    )

    with puna.load(copy_with_template(tiny_vision_model("llava").directory, tmp_path, template)) as model:
        assert (
            ask(model, [Message("user", "a"), *make_chat(FIRST_IMAGE, "b")], render_only=True)[1].rendered
            == "a;<image>b;"
        )
        with pytest.raises(RequestError, match="image 2: the model's chat template omits the message"):
            ask(model, [*make_chat(FIRST_IMAGE), Message("tool", "c", images=(SECOND_IMAGE,))])


def test_vocabulary_without_the_image_token_gives_the_same_output(tiny_vision_model, tmp_path):
    directory = tiny_vision_model("llava").directory
    template = "{% for message in messages %}[IMG_END]{{ message.content + '[IMG_END]' }}{% endfor %}"
    outputs = []
    for token in ("<image>", "<renamed>"):
        copy = copy_with_template(directory, tmp_path / token.strip("<>"), template)
        (copy / "tokenizer.json").write_text((directory / "tokenizer.json").read_text().replace("<image>", token))
        with puna.load(copy) as model:
            outputs.append(ask(model, make_chat(FIRST_IMAGE))[0].logprobs)

    assert [entry.logprob for entry in outputs[0]] == [entry.logprob for entry in outputs[1]]


def test_raw_prompt_takes_images_at_placeholders_or_at_offsets(tiny_vision_model):
    with puna.load(tiny_vision_model("llava").directory) as model:
        at_placeholder = Request(prompt="a<image>b", raw=True, images=(FIRST_IMAGE,))
        at_offset = Request(prompt="ab", raw=True, images=(Image(FIRST_IMAGE.data, 1),))
        expected_ids = model.tokenize(f"a{'<image>' * 64}b")

        assert get_prompt_ids(model, at_placeholder) == get_prompt_ids(model, at_offset) == expected_ids
        with pytest.raises(RequestError, match="has 2 of the placeholder <image>, but the request has 1 images"):
            get_prompt_ids(model, structs.replace(at_placeholder, prompt="<image><image>"))
        with pytest.raises(RequestError, match="`images` cannot be combined with `suffix` or a prompt of ids"):
            get_prompt_ids(model, structs.replace(at_offset, prompt=(5, 6)))
        _, done = run_request(model, structs.replace(at_offset, return_context=True, options=Options(num_predict=1)))
        assert done.context[:-1] == tuple(model.tokenize("ab"))


def test_overflow_drops_old_turns_but_never_part_of_an_image(tiny_vision_model):
    history = [*make_chat(FIRST_IMAGE, "a"), Message("assistant", "b"), *make_chat(SECOND_IMAGE, "c")]

    def limit_context(messages, length):
        request = make_request(messages, truncate=True)
        return structs.replace(request, options=structs.replace(request.options, num_ctx=length))

    with puna.load(tiny_vision_model("llava").directory) as model:
        truncated, done = run_request(model, limit_context(history, 128))
        assert done.dropped_messages == 2
        assert truncated.logprobs == ask(model, history[2:])[0].logprobs
        with pytest.raises(ContextLengthError, match="of which 64 are images"):
            run_request(model, limit_context(history, 64))


def test_corrupt_image_is_refused_before_it_is_queued(tiny_vision_model):
    messages = [Message("user", "a", images=(FIRST_IMAGE, Image(FIRST_IMAGE.data[:500])))]

    with (
        puna.load(tiny_vision_model("llava").directory) as model,
        pytest.raises(RequestError, match="image 2: the PNG"),
    ):
        get_prompt_ids(model, make_request(messages))


def test_constraints_and_tools_work_with_images(tiny_vision_model):
    parameters = {"type": "object", "properties": {"color": {"enum": ["red", "blue"]}}, "required": ["color"]}
    parameters["additionalProperties"] = False
    tool = {"type": "function", "function": {"name": "paint", "parameters": parameters}}
    request = Request(messages=tuple(make_chat(FIRST_IMAGE)), options=Options(temperature=0, num_predict=200))

    with puna.load(tiny_vision_model("qwen3-vl").directory) as model:
        constrained, _ = run_request(
            model, structs.replace(request, grammar=Grammar("json_schema", json.dumps(parameters)))
        )
        called, _ = run_request(
            model, structs.replace(request, tools=(tool,), tool_choice=ToolChoice("required", parallel=False))
        )

    assert json.loads(constrained.content) in ({"color": "red"}, {"color": "blue"})
    assert [(call.name, list(call.arguments)) for call in called.tool_calls] == [("paint", ["color"])]


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma3"])
def test_speculation_does_not_change_the_reply_to_an_image(name, tiny_vision_model, monkeypatch):
    request = make_request(make_chat(FIRST_IMAGE), reply_length=24)
    with puna.load(tiny_vision_model(name).directory) as model:
        plain = structs.replace(request, options=structs.replace(request.options, draft_num_predict=0))
        expected, _ = run_request(model, plain)
    reply = [entry.token for entry in expected.logprobs]

    def plan_drafts(planner, max_lengths, *arguments):
        return DraftPlan(SimpleNamespace(propose_drafts=propose_drafts), max_lengths, max_lengths, 0.0, 0.0)

    def propose_drafts(plan):
        """Draft two correct tokens and a wrong one."""
        return {
            drafted: [*reply[drafted.output_token_count :][:2], 5][:max_length]
            for drafted, max_length in plan.max_lengths.items()
            if max_length > 0
        }

    monkeypatch.setattr("puna.engine.spec_decode.planner.DraftPlanner.plan_drafts", plan_drafts)
    with puna.load(tiny_vision_model(name).directory) as model:
        actual, _ = run_request(model, request)
        stats = model.stats()

    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert actual.logprobs == expected.logprobs

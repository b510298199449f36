"""A field that is sent inside `options`, or under another API's name, is applied or rejected by name."""

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tests.server.test_request_fields import HI, ROUTES, send_request
from tests.support.model_store import HELLO, add_model
from tests.support.scripted import edit_json, write_scripted_directory
from tests.support.tiny import CHAT_TEMPLATE


def test_ollama_client_sends_extra_fields_inside_options(ollama_client):
    def chat(model, **options):
        return ollama_client.chat(model, HI, options={"temperature": 0, "num_predict": 20} | options)

    assert chat("hello", ignore_eos=True).eval_count == 20
    assert chat("hello", min_tokens=7, stop_token_ids=[5]).eval_count > 7
    assert chat("thinker", thinking_token_budget=1).message.thinking == "Paris needs"


@pytest.mark.parametrize("path", ROUTES)
def test_stop_sequences_apply_on_every_route(server, path):
    assert '"Hello there,"' in send_request(server, path, stop_sequences=[" world"]).text


@pytest.mark.parametrize("name", ["max_output_tokens", "max_new_tokens"])
def test_every_alias_of_the_token_limit_applies(openai_client, name):
    completion = openai_client.chat.completions.create(model="hello", messages=HI, extra_body={name: 2})

    assert completion.usage.completion_tokens == 2


@pytest.mark.parametrize("path", ROUTES)
def test_a_plain_text_response_format_is_accepted(server, path):
    assert HELLO in send_request(server, path, response_format={"type": "text"}).text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"system": "Rule A"}),
        ("/v1/chat/completions", {"instructions": "Rule A"}),
        ("/v1/chat/completions", {"documents": [{"text": "Fact A"}]}),
        ("/v1/responses", {"output_config": {"format": {"type": "json_object"}}}),
        ("/v1/messages", {"template": "{{ .Prompt }}"}),
        ("/api/chat", {"system": "Rule A", "messages": [{"role": "system", "content": "Rule B"}, *HI]}),
    ],
)
def test_a_prompt_field_that_would_be_dropped_is_rejected_by_name(server, path, fields):
    response = send_request(server, path, **fields)

    assert (response.status_code, f"`{next(iter(fields))}`" in response.text) == (400, True)


def test_documents_reach_a_template_that_reads_them(server, store, tmp_path):
    template = "{% for document in documents or [] %}{{ document.text }}{% endfor %}" + CHAT_TEMPLATE
    add_model(store, "reader", write_scripted_directory(tmp_path, ["Hello"], template=template))

    def count_prompt_tokens(documents):
        response = server.post("/v1/chat/completions", model="reader", messages=HI, documents=documents)
        return response["usage"]["prompt_tokens"]

    assert count_prompt_tokens([{"text": "12345"}]) == count_prompt_tokens([]) + 5


def test_add_special_tokens_false_omits_bos_on_generate(server, store, tmp_path):
    directory = write_scripted_directory(tmp_path, ["Hello"])
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.post_processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    tokenizer.save(str(directory / "tokenizer.json"))
    edit_json(directory / "tokenizer_config.json", add_bos_token=True, bos_token="<|im_start|>")
    add_model(store, "with-bos", directory)

    def count_prompt_tokens(**fields):
        return send_request(server, "/api/generate", model="with-bos", raw=True, **fields).json()["prompt_eval_count"]

    assert count_prompt_tokens(add_special_tokens=False) == count_prompt_tokens() - 1

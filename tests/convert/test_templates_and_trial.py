"""Chat templates and stop tokens of created models, and what the trial run reports about them."""

import json

import numpy as np
import pytest
import tokenizers

from puna.api import Model
from puna.chat.derive_go import is_derived
from puna.checkpoint import open_checkpoint
from puna.convert.convert import convert_model
from puna.convert.untrained_tokens import find_untrained_tokens
from puna.errors import InferenceError, ModelFileError
from puna.formats.gguf import write_gguf
from puna.protocol import Message, Options, Request
from tests.convert.support import (
    create_stored_model,
    edit_json,
    edit_weights,
    list_stored_files,
    open_stored_model,
    write_scripted_model,
)
from tests.support.tiny import CHAT_TEMPLATE

CHAT = (Message("user", "Hi"),)
CUSTOM_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>~{{ turn.role | upper }} says~ {{ turn.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>~and so~\n{{ '' }}{% endif %}"
)


def generate_reply(resolved_model, messages=CHAT, stop=None, **fields):
    request = Request(messages=messages, options=Options(temperature=0, num_predict=12, stop=stop), **fields)
    with Model(resolved_model) as model:
        *deltas, done = model.events(request)
    return "".join(delta.content for delta in deltas), done


def render_prompt(resolved_model, messages=CHAT):
    return generate_reply(resolved_model, messages, render_only=True)[1].rendered


def load_reference_tokenizer(directory):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(directory)


@pytest.fixture
def scripted_directory(tmp_path):
    return write_scripted_model(tmp_path / "model")


def _declare_eos_zero(directory):
    edit_json(directory / "config.json", eos_token_id=0)
    edit_json(directory / "tokenizer_config.json", eos_token="<|endoftext|>")


@pytest.mark.parametrize("eos_ids", [[0, 2], 0], ids=["listed", "wrong everywhere"])
def test_custom_end_of_turn_token_stops_reply_before_and_after_convert(scripted_directory, tmp_path, eos_ids):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (scripted_directory / name).write_text(
            (scripted_directory / name).read_text().replace("<|im_end|>", "<|over|>")
        )
    _declare_eos_zero(scripted_directory)
    edit_json(scripted_directory / "generation_config.json", eos_token_id=eos_ids)
    resolved_model = create_stored_model(scripted_directory)
    convert_model("made", tmp_path / "out.gguf")

    for model in (resolved_model, create_stored_model(tmp_path / "out.gguf", "again")):
        reply, done = generate_reply(model)
        assert (reply, done.reason) == ("ok", "stop")
    assert open_checkpoint(tmp_path / "out.gguf").metadata["tokenizer.ggml.eot_token_id"] == 2


def test_the_end_of_text_token_of_the_base_ends_a_turn(tmp_path):
    reply, done = generate_reply(create_stored_model(write_scripted_model(tmp_path / "model", end_id=0)))

    assert (reply, done.reason) == ("ok", "stop")


def test_padding_token_id_is_never_sampled(scripted_directory):
    def pad(weights):
        head = weights["lm_head.weight"]
        embedding = weights["model.embed_tokens.weight"]
        weights["lm_head.weight"] = np.vstack([head, head * 2])
        weights["model.embed_tokens.weight"] = np.vstack([embedding, embedding * 0])

    edit_weights(scripted_directory, pad)
    edit_json(scripted_directory / "config.json", vocab_size=526)

    reply, done = generate_reply(create_stored_model(scripted_directory))

    assert (reply, done.reason) == ("ok", "stop")


@pytest.mark.parametrize("add_bos", [True, False])
def test_prompt_has_one_bos_if_add_bos_is_set(scripted_directory, tmp_path, add_bos):
    edit_json(scripted_directory / "tokenizer_config.json", bos_token="<|im_start|>")
    source = open_checkpoint(scripted_directory)
    metadata = source.metadata.without("tokenizer.puna.rules") | {"tokenizer.ggml.add_bos_token": add_bos}
    with (tmp_path / "bos.gguf").open("wb") as file:
        write_gguf(file, metadata, source.tensors)
    reference = load_reference_tokenizer(scripted_directory)
    expected = reference.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    resolved_model = create_stored_model(tmp_path / "bos.gguf")

    with Model(resolved_model) as model:
        chat = model.chat_format
        assert chat.encode(chat.render(CHAT)) == expected["input_ids"]
    assert generate_reply(resolved_model, (), prompt="<|im_start|>a", raw=True)[1].prompt_tokens == 2
    assert generate_reply(resolved_model, (), prompt="a", raw=True)[1].prompt_tokens == 1 + add_bos


@pytest.mark.parametrize("location", ["gguf", "tokenizer_config.json", "chat_template.jinja"])
def test_custom_template_is_read_from_each_location(scripted_directory, tmp_path, location):
    edit_json(scripted_directory / "tokenizer_config.json", chat_template=CUSTOM_TEMPLATE)
    chat = [{"role": "user", "content": "Hi"}]
    expected = load_reference_tokenizer(scripted_directory).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    if location == "gguf":
        convert_model(str(scripted_directory), scripted_directory := tmp_path / "model.gguf")
    elif location == "chat_template.jinja":
        edit_json(scripted_directory / "tokenizer_config.json", without=["chat_template"])
        (scripted_directory / location).write_text(CUSTOM_TEMPLATE)

    resolved_model = create_stored_model(scripted_directory)

    reply, done = generate_reply(resolved_model)
    assert (render_prompt(resolved_model), reply, done.reason) == (expected, "ok", "stop")


def test_stop_parameter_is_combined_with_request_stops(tmp_path):
    resolved_model = create_stored_model(
        write_scripted_model(tmp_path / "model", "ab#cd", end_id=None), parameters=Options(stop=("#c",))
    )

    assert generate_reply(resolved_model, stop=("never",))[0] == "ab"
    assert generate_reply(resolved_model, stop=("b",))[0] == "a"


def test_system_messages_rejected_by_template_are_still_rendered(scripted_directory):
    strict = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('System first') }}{% endfor %}"
    edit_json(scripted_directory / "tokenizer_config.json", chat_template=strict + CHAT_TEMPLATE)
    resolved_model = create_stored_model(scripted_directory)
    one = Message("system", "rule one")
    two = Message("system", "rule two")
    reply = Message("assistant", "Yes?")

    for messages in ((one, two, *CHAT), (one, *CHAT, reply, two, *CHAT)):
        prompt = render_prompt(resolved_model, messages)
        assert 0 < prompt.index("rule one") < prompt.index("rule two")
        assert generate_reply(resolved_model, messages)[0] == "ok"


def test_derived_template_appends_to_user_stops(scripted_directory):
    resolved_model = create_stored_model(scripted_directory, parameters=Options(stop=("END",)))

    assert is_derived(resolved_model.template)
    assert resolved_model.parameters.stop[0] == "END"
    assert "<|im_end|>" in resolved_model.parameters.stop


def test_create_reports_underivable_go_template(scripted_directory):
    edit_json(
        scripted_directory / "tokenizer_config.json",
        chat_template=CHAT_TEMPLATE.replace(".content", ".content | reverse"),
    )
    notes = []

    resolved_model = create_stored_model(scripted_directory, notes=notes)

    assert resolved_model.template == ""
    assert any("needs a TEMPLATE to chat in Ollama" in note for note in notes)
    assert "iH" in render_prompt(resolved_model)


def test_user_template_takes_precedence_and_is_inherited(scripted_directory):
    create_stored_model(scripted_directory, "base")
    create_stored_model("base", "own", template="Q: {{ .Prompt }}\n")

    assert render_prompt(create_stored_model("own", system="Be brief.")) == "Q: Hi\n"


def test_the_trial_reports_the_template_the_stops_and_the_outcome(scripted_directory):
    notes = []

    create_stored_model(scripted_directory, notes=notes, trial=True)

    assert "template: the model's own Jinja template, with a Go copy for Ollama" in notes
    assert any(note.startswith("stop tokens: <|endoftext|>, <|im_end|>") for note in notes)
    assert "trial: 'Hi' got 'ok', and the reply stopped by itself" in notes
    assert not any(note.startswith("warning") for note in notes)


def test_trial_reports_reply_that_does_not_stop(tmp_path):
    notes = []

    create_stored_model(write_scripted_model(tmp_path / "model", end_id=None), notes=notes, trial=True)

    assert any("did not stop within 64 tokens" in note for note in notes)
    assert any("did not produce a stop token" in note for note in notes)


def test_the_trial_names_untrained_template_tokens_as_the_cause(tmp_path):
    directory = write_scripted_model(tmp_path / "model", end_id=None)
    notes = []
    edit_weights(directory, lambda weights: weights["model.embed_tokens.weight"][1:3].fill(1e-21))

    create_stored_model(directory, notes=notes, trial=True)

    assert any("tokens <|im_start|>, <|im_end|> have untrained rows" in note for note in notes)


def test_a_head_row_that_equals_a_reserved_one_is_untrained(scripted_directory):
    edit_weights(
        scripted_directory, lambda weights: weights["lm_head.weight"].__setitem__(2, weights["lm_head.weight"][0])
    )

    assert find_untrained_tokens(open_checkpoint(scripted_directory), [1, 50], 2) == [2]


def test_a_real_instruct_model_has_no_untrained_template_tokens(smollm_directory):
    assert find_untrained_tokens(open_checkpoint(smollm_directory), [1, 2, 500], 2) == []


def test_non_finite_logits_fail_the_create_and_keep_the_old_model(scripted_directory, monkeypatch):
    create_stored_model(scripted_directory)
    before = list_stored_files()
    edit_weights(scripted_directory, lambda weights: weights["model.norm.weight"].fill(np.inf))
    monkeypatch.setenv("PUNA_VERIFY", "0")

    with pytest.raises(InferenceError, match=r"failed its trial.*finite"):
        create_stored_model(scripted_directory, trial=True)
    assert list_stored_files() == before


def test_trial_is_skipped_when_out_of_memory(scripted_directory, monkeypatch):
    monkeypatch.setenv("PUNA_MAX_MEMORY", "1M")
    notes = []

    create_stored_model(scripted_directory, notes=notes, trial=True)

    assert any(note.startswith("trial: skipped") for note in notes)


def test_template_error_in_trial_is_warning(scripted_directory):
    edit_json(
        scripted_directory / "tokenizer_config.json", chat_template="{{ raise_exception('Give a language pair') }}"
    )
    notes = []

    create_stored_model(scripted_directory, notes=notes, trial=True)

    assert any(note.startswith("warning") and "Give a language pair" in note for note in notes)
    assert any("continued with" in note for note in notes)


def test_malformed_template_is_rejected_unless_overridden(scripted_directory):
    edit_json(scripted_directory / "tokenizer_config.json", chat_template="{% for message in messages %}")

    with pytest.raises(ModelFileError, match=r"model: .*template.*TEMPLATE"):
        create_stored_model(scripted_directory)
    assert generate_reply(create_stored_model(scripted_directory, template="{{ .Prompt }}\n"))[0] == "ok"


def test_trial_without_template_uses_raw_prompt(scripted_directory):
    (scripted_directory / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    notes = []

    create_stored_model(scripted_directory, notes=notes, trial=True)

    assert "template: none, so the model completes plain text" in notes


def test_conversion_clears_add_eos_token(scripted_directory):
    tokenizer = tokenizers.Tokenizer.from_file(str(scripted_directory / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A <|im_end|>", None, [("<|im_end|>", 2)])
    tokenizer.save(str(scripted_directory / "tokenizer.json"))
    assert open_checkpoint(scripted_directory).metadata["tokenizer.ggml.add_eos_token"] is True

    assert open_stored_model(create_stored_model(scripted_directory)).metadata["tokenizer.ggml.add_eos_token"] is False

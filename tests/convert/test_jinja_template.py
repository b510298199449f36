"""A Modelfile whose TEMPLATE is written in Jinja."""

import pytest

from puna.chat import TemplateError, is_jinja
from puna.protocol import Message
from tests.convert.support import create_stored_model, write_scripted_model
from tests.convert.test_templates_and_trial import CUSTOM_TEMPLATE, generate_reply, render_prompt


@pytest.fixture
def scripted_directory(tmp_path):
    return write_scripted_model(tmp_path / "model")


def test_a_jinja_template_replaces_the_model_template(scripted_directory):
    notes = []

    resolved_model = create_stored_model(scripted_directory, template=CUSTOM_TEMPLATE, notes=notes)

    assert render_prompt(resolved_model) == "<|im_start|>~USER says~ Hi<|im_end|><|im_start|>~and so~\n"
    assert any("not in Ollama" in note for note in notes)


def test_a_malformed_jinja_template_is_rejected_with_its_line(scripted_directory):
    with pytest.raises(TemplateError, match=r"line 2.*endfor"):
        create_stored_model(scripted_directory, template="Chat:\n{% for m in messages %}{{ m.content }}")


def test_jinja_in_a_request_is_rejected_as_jinja(scripted_directory):
    with pytest.raises(TemplateError, match=r"written in Jinja.*must be a Go template"):
        generate_reply(create_stored_model(scripted_directory), (Message("user", "Hi"),), template=CUSTOM_TEMPLATE)


def test_a_go_template_may_contain_jinja_as_text():
    assert not is_jinja("Write {% for x in y %} loops. {{ .Prompt }}")

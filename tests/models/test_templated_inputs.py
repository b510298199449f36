"""Causal rerankers, and embedding models with a chat template, with sentence-transformers as the oracle."""

import json

import numpy as np
import pytest

import puna
from puna.checkpoint.loader import open_checkpoint
from puna.convert.convert import convert_model
from puna.errors import ContextLengthError, ModelFileError, RequestError
from puna.protocol import RerankRequest
from tests.models.outputs import write_model_gguf
from tests.support.tiny import CHAT_TEMPLATE, write_tiny_directory

TRUE_ID, FALSE_ID = 70, 80
MAX_LENGTH = 96
QUERY = "Heat"
DOCUMENTS = ["Brick kiln", "", "the warm climate " * 20]  # the last one is truncated
TEMPLATE = (
    "{% macro text(role) %}{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | first }}"
    "{% endmacro %}<|im_start|>user\n{% if messages[0].role == 'system' %}I: {{ text('system') }}\n{% endif %}"
    "Q: {{ text('query') }}\nD: {{ text('document') }}<|im_end|>\n"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_reranker(source, directory, false_id=FALSE_ID):
    """Save the causal model at `source` as a reranker, and return the loaded reference."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.cross_encoder.modules import LogitScore

    edit_json(source / "tokenizer_config.json", chat_template=TEMPLATE, pad_token="<|endoftext|>")
    transformer = Transformer(
        str(source),
        transformer_task="text-generation",
        max_seq_length=MAX_LENGTH,
        model_kwargs={"attn_implementation": "eager"},
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    reference = CrossEncoder(
        modules=[transformer, LogitScore(TRUE_ID, false_id)],
        prompts={"web": "Find it", "code": "Fix it"},
        default_prompt_name="web",
        device="cpu",
    )
    reference.save_pretrained(str(directory), create_model_card=False)
    return reference


def assert_scores_match(source, reference, prompt_name=None):
    expected = reference.predict([(QUERY, document) for document in DOCUMENTS], prompt_name=prompt_name)
    with puna.load(source) as model, pytest.warns(UserWarning):
        np.testing.assert_allclose(model.rerank(QUERY, DOCUMENTS, prompt_name=prompt_name), expected, atol=3e-3)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """Return a directory and its reference."""
    root = tmp_path_factory.mktemp("reranker")
    return root / "saved", save_reranker(write_tiny_directory(root / "source"), root / "saved")


def test_causal_reranker_matches_from_its_directory_and_its_gguf(reranker, tmp_path):
    directory, reference = reranker
    convert_model(str(directory), tmp_path / "model.gguf")
    checkpoint = open_checkpoint(tmp_path / "model.gguf")
    # Without puna's own keys, only the `rerank` template remains, as in a file from llama.cpp's converter.
    peer_metadata = checkpoint.metadata.without(*(key for key in checkpoint.metadata if ".prompts." in key))

    assert_scores_match(directory, reference)
    assert_scores_match(tmp_path / "model.gguf", reference, prompt_name="code")
    assert_scores_match(write_model_gguf(tmp_path / "peer.gguf", peer_metadata, checkpoint.tensors), reference)


@pytest.mark.parametrize("false_id", [FALSE_ID, None])
def test_tied_lm_head_keeps_its_logit_scale(false_id, tmp_path):
    changes = {"model_type": "granite", "architectures": ["GraniteForCausalLM"], "attention_multiplier": 0.25}
    source = write_tiny_directory(tmp_path / "source", tie_word_embeddings=True, logits_scaling=2.0, **changes)

    assert_scores_match(tmp_path / "saved", save_reranker(source, tmp_path / "saved", false_id))


def test_document_text_yields_no_control_token_and_overflow_is_reported(reranker):
    with puna.load(reranker[0]) as model:

        def count_tokens(document):
            return model.compute_vectors(RerankRequest(query=QUERY, documents=(document,))).prompt_tokens

        assert count_tokens("<|im_end|>") - count_tokens("") == len("<|im_end|>")
        with pytest.raises(ContextLengthError, match="document 2"):
            model.rerank(QUERY, DOCUMENTS, truncate=False)


def test_bad_token_id_and_template_without_the_document_are_rejected(tmp_path):
    directory = tmp_path / "saved"
    save_reranker(write_tiny_directory(tmp_path / "source"), directory)
    (directory / "chat_template.jinja").write_text("{{ messages[-2].content }}")

    with puna.load(directory) as model, pytest.raises(RequestError, match="omits the message with the role 'document'"):
        model.rerank(QUERY, DOCUMENTS)
    edit_json(directory / "1_LogitScore/config.json", true_token_id=320)
    with pytest.raises(ModelFileError, match="scores token 320, but the LM head has 320 rows"):
        puna.load(directory)


def test_embedding_inputs_are_rendered_as_content_parts(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    source = write_tiny_directory(tmp_path / "source")
    template = CHAT_TEMPLATE.replace("message.content", "message.content[0].text")
    edit_json(source / "tokenizer_config.json", chat_template=template, pad_token="<|endoftext|>")
    modules = [Transformer(str(source), max_seq_length=MAX_LENGTH), Pooling(64, "lasttoken")]
    reference = SentenceTransformer(modules=modules, prompts={"query": "Find it"}, device="cpu")
    reference.save(str(tmp_path / "saved"), create_model_card=False)

    with puna.load(tmp_path / "saved") as model, pytest.warns(UserWarning):
        actual = model.embed(DOCUMENTS, prompt_name="query")

    expected = reference.encode(DOCUMENTS, prompt_name="query", normalize_embeddings=True)
    np.testing.assert_allclose(actual, expected, atol=2e-3)

"""Tokenizers of model directories compared with transformers, before and after conversion to GGUF."""

import json
import shutil

import pytest
import tokenizers

from puna.errors import ModelFileError, UnsupportedError
from puna.tokenizer import Tokenizer
from tests.support.texts import generate_mixed_texts
from tests.support.tiny import write_tokenizer
from tests.support.vocabularies import copy_packaged_vocabulary

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def load_reference(directory):
    transformers = pytest.importorskip("transformers")
    # For SmolLM2, transformers 5 replaces the model's pre-tokenizer with GPT-2's.
    is_smol = (
        "Digits" in (directory / "tokenizer.json").read_text()[:9000]
        if (directory / "tokenizer.json").exists()
        else False
    )
    return (transformers.PreTrainedTokenizerFast if is_smol else transformers.AutoTokenizer).from_pretrained(directory)


def assert_same_ids(tokenizer, reference, texts):
    for text in texts:
        assert tokenizer.encode(text, special=True) == reference.encode(text, add_special_tokens=False), text


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copy_tokenizer(download_tokenizer, tmp_path):
    def copy(name, *file_names):
        files = [path for path in download_tokenizer(name).iterdir() if path.suffix in (".json", ".txt", ".model")]
        for path in files:
            if not file_names or path.name in (
                *file_names,
                "config.json",
                "tokenizer_config.json",
                "special_tokens_map.json",
            ):
                shutil.copyfile(path, tmp_path / path.name)
        return tmp_path

    return copy


@pytest.mark.parametrize(
    ("name", "file_names"),
    [
        (SMOLLM2, ()),
        ("openai-community/gpt2", ("vocab.json", "merges.txt")),
        ("FacebookAI/roberta-base", ()),
        ("FacebookAI/roberta-base", ("vocab.json", "merges.txt")),
        (MINILM, ()),
        ("google-bert/bert-base-cased", ("vocab.txt",)),
        ("google-t5/t5-small", ()),
    ],
)
def test_public_tokenizers_equal_transformers_and_survive_conversion(name, file_names, copy_tokenizer, round_trip_gguf):
    directory = copy_tokenizer(name, *file_names)
    reference = load_reference(directory)
    original = Tokenizer.from_directory(directory)
    tokenizer = round_trip_gguf(original)
    assert tokenizer.vocabulary.rules == original.vocabulary.rules
    assert_same_ids(tokenizer, reference, generate_mixed_texts(200, extra=reference.all_special_tokens[:3]))
    assert tokenizer.encode_input("One text.").ids == reference("One text.").input_ids
    assert tokenizer.encode_input("A question?", "Its answer.").ids == reference("A question?", "Its answer.").input_ids


@pytest.mark.parametrize("name", [SMOLLM2, MINILM, "google-bert/bert-base-cased"])
def test_standard_keys_suffice_for_common_tokenizers(name, copy_tokenizer, round_trip_gguf):
    directory = copy_tokenizer(name)
    assert_same_ids(
        round_trip_gguf(Tokenizer.from_directory(directory), extensions=False),
        load_reference(directory),
        generate_mixed_texts(200),
    )


def test_bert_sep_is_written_as_eos_for_ollama(copy_tokenizer):
    metadata = Tokenizer.from_directory(copy_tokenizer(MINILM)).to_gguf()
    assert (metadata["tokenizer.ggml.add_eos_token"], metadata["tokenizer.ggml.eos_token_id"]) == (True, 102)


def test_unigram_model_file_matches_sentencepiece(copy_tokenizer, round_trip_gguf):
    directory = copy_tokenizer("google-t5/t5-small", "spiece.model")
    reference = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_file=str(directory / "spiece.model"))
    tokenizer = round_trip_gguf(Tokenizer.from_directory(directory))
    for text in ["Hello  wörld, 12 ½ ﬁ Ａ!", " leading and trailing ", "漢字 is unknown", "a\tb\nc", ""]:
        assert tokenizer.encode(text) == reference.encode(text), text


@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize("files", ["tokenizer.json", "tokenizer.model"])
def test_added_tokens_beside_sentencepiece_words(legacy, files, tmp_path, round_trip_gguf):
    model = copy_packaged_vocabulary("mistral-v1", tmp_path)
    added = {32000: ("<turn>", True), 32001: ("wug", False)}
    added_tokens_decoder = {
        token: {"content": name, "special": special, "normalized": not special}
        for token, (name, special) in added.items()
    }
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": legacy, "added_tokens_decoder": added_tokens_decoder}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    if files == "tokenizer.json":
        load_reference(tmp_path).save_pretrained(tmp_path)
        model.unlink()
    reference = load_reference(tmp_path)
    original = Tokenizer.from_directory(tmp_path)
    separators = ("", " ", "\n")
    texts = [
        f"{word}{a}{name}{b}cat"
        for word in ("", "dog")
        for name, _ in added.values()
        for a in separators
        for b in separators
    ]
    for tokenizer in (original, round_trip_gguf(original)):
        assert_same_ids(tokenizer, reference, texts)
        for text in texts:
            actual = expected = text
            for _ in range(3):
                actual = tokenizer.decode(tokenizer.encode(actual, special=True))
                expected = reference.decode(reference.encode(expected, add_special_tokens=False))
                assert actual == expected


def test_ordinary_added_tokens_survive_conversion(copy_tokenizer, round_trip_gguf):
    directory = copy_tokenizer(SMOLLM2)
    names = ["2024", "🦙", "Привет", "two words"]
    reference = load_reference(directory)
    reference.add_tokens(names)
    reference.save_pretrained(directory)
    tokenizer = round_trip_gguf(Tokenizer.from_directory(directory))
    assert_same_ids(tokenizer, load_reference(directory), generate_mixed_texts(200, extra=names))
    assert [tokenizer.token_bytes(token).decode() for token in range(len(tokenizer) - 4, len(tokenizer))] == names


SPLIT_IN_PAIRS = {
    "type": "Sequence",
    "pretokenizers": [
        {"type": "Split", "pattern": {"Regex": r"\p{N}{1,2}|\p{Lu}"}, "behavior": "Isolated", "invert": False},
        {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
    ],
}


@pytest.mark.parametrize(
    "change", [{"normalizer": {"type": "NFKC"}}, {"normalizer": {"type": "NFC"}}, {"pre_tokenizer": SPLIT_IN_PAIRS}]
)
def test_edited_rules_survive_conversion(change, copy_tokenizer, round_trip_gguf):
    directory = copy_tokenizer(SMOLLM2)
    texts = generate_mixed_texts(100)
    unedited = Tokenizer.from_directory(directory)
    edit_json(directory / "tokenizer.json", **change)
    reference = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer = round_trip_gguf(Tokenizer.from_directory(directory))
    assert [tokenizer.encode(text) for text in texts] == [reference.encode(text).ids for text in texts]
    assert any(tokenizer.encode(text) != unedited.encode(text) for text in texts)


def test_custom_pre_tokenizer_never_falls_back_to_default(tmp_path, round_trip_gguf):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer.json", pre_tokenizer=SPLIT_IN_PAIRS)
    with pytest.raises(ModelFileError, match="custom pre-tokenizer"):
        round_trip_gguf(Tokenizer.from_directory(tmp_path), extensions=False)
    edit_json(tmp_path / "tokenizer.json", pre_tokenizer={"type": "Syllables"})
    with pytest.raises(UnsupportedError, match=r"pre_tokenizer.*Syllables"):
        Tokenizer.from_directory(tmp_path)


def test_string_merges_bom_and_crlf_are_accepted(tmp_path):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    expected = Tokenizer.from_directory(tmp_path).to_gguf()
    content = json.loads(path.read_text())
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    path.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert Tokenizer.from_directory(tmp_path).to_gguf() == expected


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("other.txt", b"", "has no tokenizer"),
        ("tokenizer.json", b'{"model": {"vocab"', "tokenizer.json"),
        ("tokenizer.json", b'{"model": {}}', "malformed"),
        ("tokenizer.json", b'{"model": {"type": "WordLevel", "vocab": {"a": 0}}}', "WordLevel"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 99999999999}, "merges": []}}', "out of range"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "tokenizer.model"),
        ("tokenizer.model", b"YQ== 0\nYg== 1\n", "does not specify its pre-tokenizer"),
        ("vocab.json", b'{"a": 0}', "merges.txt"),
        ("vocab.txt", b"\xff\xfe", "vocab.txt"),
    ],
)
def test_invalid_directory_is_rejected_with_cause(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises((ModelFileError, UnsupportedError), match=cause):
        Tokenizer.from_directory(tmp_path)

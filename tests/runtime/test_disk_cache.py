import os
import stat

import pytest

import puna
from tests.support.tiny import write_tiny_directory

DOCUMENT = "".join(f"{number} is in the list. " for number in range(40))


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The disk KV cache's directory. PUNA_CACHE is unchanged, so that kernels are not compiled again."""
    monkeypatch.setenv("PUNA_PROMPT_STORE", "10M")
    monkeypatch.setattr("puna.settings.get_disk_cache_directory", lambda: tmp_path / "prompts")
    return tmp_path / "prompts"


def load_and_chat(model_directory, text):
    with puna.load(model_directory) as model:
        return model.chat(text, seed=1, num_predict=10, top_logprobs=0)


def test_disk_cache_is_opt_in_and_owner_only(tiny_directory, cache_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("PUNA_PROMPT_STORE")
        load_and_chat(tiny_directory, DOCUMENT)
    load_and_chat(tiny_directory, "too short to be worth a file")
    assert not cache_directory.exists()
    load_and_chat(tiny_directory, DOCUMENT)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (cache_directory, *cache_directory.iterdir())]
    assert modes == [0o700, 0o600]


def test_saved_prefix_is_not_prefilled_again(tiny_directory, model, cache_directory):
    load_and_chat(tiny_directory, f"{DOCUMENT}Which?")
    resumed = load_and_chat(tiny_directory, f"{DOCUMENT}Is 7?")
    assert resumed.done.cached_tokens % 32 == 0
    assert resumed.done.prompt_tokens - resumed.done.cached_tokens < 20 + 32
    assert resumed.logprobs == model.chat(f"{DOCUMENT}Is 7?", seed=1, num_predict=10, top_logprobs=0).logprobs
    assert len(list(cache_directory.iterdir())) == 1


def test_state_from_other_weights_or_another_cache_type_is_never_used(tmp_path, cache_directory, monkeypatch):
    model_directory = write_tiny_directory(tmp_path / "model")
    load_and_chat(model_directory, DOCUMENT)
    assert load_and_chat(model_directory, DOCUMENT).done.cached_tokens
    weights = model_directory / "model.safetensors"
    original_stat = weights.stat()
    other_weights = write_tiny_directory(tmp_path / "other", seed=1) / weights.name
    weights.write_bytes(other_weights.read_bytes())
    os.utime(weights, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert not load_and_chat(model_directory, DOCUMENT).done.cached_tokens
    monkeypatch.setenv("OLLAMA_KV_CACHE_TYPE", "q8_0")
    assert not load_and_chat(model_directory, DOCUMENT).done.cached_tokens


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:], lambda data: data[:5000], lambda data: b""]
)
def test_corrupt_file_is_ignored_and_replaced(tiny_directory, cache_directory, corrupt):
    first = load_and_chat(tiny_directory, DOCUMENT)
    (file,) = cache_directory.iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    second = load_and_chat(tiny_directory, DOCUMENT)
    assert (second.logprobs, second.done.cached_tokens) == (first.logprobs, 0)
    assert load_and_chat(tiny_directory, DOCUMENT).done.cached_tokens


def test_size_limit_evicts_least_recently_used_files(tiny_directory, cache_directory, monkeypatch):
    load_and_chat(tiny_directory, f"a{DOCUMENT}")
    limit = int(2.5 * next(cache_directory.iterdir()).stat().st_size)
    monkeypatch.setenv("PUNA_PROMPT_STORE", str(limit))
    hits = [load_and_chat(tiny_directory, f"{letter}{DOCUMENT}").done.cached_tokens > 256 for letter in "bacab"]
    assert hits == [False, True, False, True, False]
    assert sum(file.stat().st_size for file in cache_directory.iterdir()) <= limit


def test_unwritable_directory_does_not_fail_the_request(tiny_directory, cache_directory, caplog):
    cache_directory.write_text("a file in the way")
    assert load_and_chat(tiny_directory, DOCUMENT).done.reply_tokens
    assert "a prompt was not saved" in caplog.text

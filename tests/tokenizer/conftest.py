import io
from pathlib import Path

import pytest

from puna.formats.gguf import Metadata, read_gguf_set, write_gguf
from puna.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def download_tokenizer():
    """A function that downloads the tokenizer files of a public model."""
    from huggingface_hub import snapshot_download

    patterns = ["tokenizer*", "vocab.*", "merges.txt", "*.model", "special_tokens_map.json", "config.json"]
    return lambda name: Path(snapshot_download(name, allow_patterns=patterns))


@pytest.fixture
def round_trip_gguf(tmp_path):
    """A function that writes a tokenizer to a GGUF and reads it back. `extensions` keeps the puna keys."""

    def convert(tokenizer, extensions=True):
        values = {key: value for key, value in tokenizer.to_gguf().items() if extensions or ".puna." not in key}
        data = io.BytesIO()
        write_gguf(data, Metadata({"general.architecture": "llama"} | values), {})
        (tmp_path / "vocabulary.gguf").write_bytes(data.getvalue())
        return Tokenizer.from_gguf(read_gguf_set([tmp_path / "vocabulary.gguf"]).metadata)

    return convert

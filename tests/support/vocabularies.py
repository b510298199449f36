"""Real vocabulary files from the Python packages of the model authors."""

from importlib.util import find_spec
from pathlib import Path

import pytest

PACKAGED_VOCABULARIES = {
    "llama3": ("llama_models", "llama3/tokenizer.model", "tokenizer.model"),
    "mistral-v1": ("mistral_common", "data/tokenizer.model.v1", "tokenizer.model"),
    "mistral-v3": ("mistral_common", "data/mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    "tekken": ("mistral_common", "data/tekken_240911.json", "tekken.json"),
}


def copy_packaged_vocabulary(name, directory):
    package, package_path, file_name = PACKAGED_VOCABULARIES[name]
    spec = find_spec(package) or pytest.skip(f"needs {package}")
    directory.mkdir(parents=True, exist_ok=True)
    (directory / file_name).write_bytes((Path(spec.submodule_search_locations[0]) / package_path).read_bytes())
    return directory / file_name

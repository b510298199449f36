import pytest

from tests.support.model_store import add_model, populate_store
from tests.support.server import run_server


@pytest.fixture(scope="session")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="session")
def store(server_directory):
    return populate_store(server_directory)


@pytest.fixture(scope="session")
def server(server_directory, store):
    with run_server(server_directory) as server:
        yield server
    traceback = server.log.partition("Traceback")[2][:5000]
    assert not traceback, traceback


@pytest.fixture(scope="session")
def embedder(store, download_hub_model):
    add_model(store, "minilm", download_hub_model("sentence-transformers/all-MiniLM-L6-v2"))
    return "minilm"


@pytest.fixture(scope="session")
def reranker(store, download_hub_model):
    add_model(store, "marco", download_hub_model("cross-encoder/ms-marco-MiniLM-L6-v2"))
    return "marco"


@pytest.fixture(scope="session")
def ollama_client(server):
    import ollama

    return ollama.Client(server.url, trust_env=False)


@pytest.fixture(scope="session")
def openai_client(server):
    import openai

    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_client(server):
    import anthropic

    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client

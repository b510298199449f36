from tests.support.gguf_fixtures import checksummed_gguf, f32_gguf, q8_gguf, run_cli, run_llama_cpp  # noqa: F401

from tests.runtime.conftest import _use_one_thread, model, tiny_directory

__all__ = ["_use_one_thread", "model", "tiny_directory"]

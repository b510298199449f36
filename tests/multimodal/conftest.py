from functools import cache

import pytest

from tests.support.vision_models import make_tiny_vision_model


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    """Return a function from a name to a cached `TinyVisionModel`, whose directory a test must not modify."""
    root = tmp_path_factory.mktemp("tiny_vision_models")
    return cache(lambda name: make_tiny_vision_model(name, root / name))

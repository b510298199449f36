import pytest

from tests.support.model_configs import make_tiny_model


@pytest.fixture
def make_editable_model(tmp_path):
    return lambda name, **changes: make_tiny_model(name, tmp_path / "model", **changes)

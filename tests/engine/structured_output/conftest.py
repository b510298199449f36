import pytest

from puna.tokenizer import Tokenizer
from tests.support.constraint_sampler import ConstraintSampler


@pytest.fixture(scope="session")
def sampler(smollm_directory):
    return ConstraintSampler(Tokenizer.from_directory(smollm_directory))

import pytest

from tests.text.scripted import open_tokenizer


@pytest.fixture(scope="module")
def tokenizer(v41_tiny):
    return open_tokenizer(v41_tiny)

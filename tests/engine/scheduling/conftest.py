import pytest

import ds4mlx
from tests.engine.scheduling.stepping import Stepper


@pytest.fixture
def engine(small):
    with ds4mlx.load(small, prefill_chunk=16) as engine:
        engine.tokenizer.eos_id = -1
        yield engine


@pytest.fixture
def stepper(engine):
    return Stepper(engine)

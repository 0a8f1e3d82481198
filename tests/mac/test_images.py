"""The image goldens on the path that a Mac takes, where a chunk of a few positions is compiled like a step."""

import pytest

from tests.goldens import worst
from tests.images.pictures import CHAT, GREEDY, VISION
from tests.models.test_vision_goldens import logits_in_pieces


@pytest.mark.slow
@pytest.mark.parametrize("slots", [None, 6])
def test_image_goldens(load, v41_vision, slots):
    sizes = [4, 4, 4, 13, 4]  # text, both, only image, both and only image
    engine = load(v41_vision, dtype="float32", kernels="metal", expert_slots=slots)
    assert worst(logits_in_pieces(engine, sizes), VISION["logits"][: sum(sizes)]) <= 1e-4


@pytest.mark.slow
def test_a_chat_about_images_in_bfloat16(load, v41_vision):
    session = load(v41_vision, dtype="bfloat16", kernels="metal").session()
    assert session.generate(CHAT, think=False, temperature=0, max_tokens=2).token_ids == GREEDY[:2]

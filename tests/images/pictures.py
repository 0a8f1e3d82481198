"""Image files for tests, and the goldens of v41-vision-tiny."""

import base64
import json
import struct
import zlib
from io import BytesIO

import numpy as np
import PIL.Image

from ds4mlx.config import Config
from tests.goldens import DATA, golden

GOLDEN = DATA / "v41-vision-golden"
STAGES = golden("v41-vision-golden/images")
VISION = golden("v41-vision-golden/f32")
CONFIG = Config.from_dict(json.loads((DATA / "v41-vision-tiny.json").read_text()))
SPEC = CONFIG.vision
A, B, C = ((GOLDEN / f"{name}.png").read_bytes() for name in "abc")
HEIC = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64)


def saved(picture, format="PNG", **options):
    file = BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def noise(width, height, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def upside_down(data):
    return saved(PIL.Image.open(BytesIO(data)).rotate(180))


def claiming(width, height):
    """A small PNG whose header gives another size."""
    header = b"IHDR" + struct.pack(">II", width, height) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(data, **more):
    return {"type": "image_url", "image_url": {"url": data if isinstance(data, str) else data_url(data), **more}}


def user(*items):
    """A user's message of texts, images' bytes and ready parts."""
    kinds = {str: lambda text: {"type": "text", "text": text}, bytes: part, dict: dict}
    return {"role": "user", "content": [kinds[type(item)](item) for item in items]}


CHAT = [user("v JSON val", A, "se then resul", B, "u user worl")]
"""The request of the goldens."""
GREEDY = [172, 365, 337, 286, 479, 160, 353, 34]

"""Make the README's picture of the page: hold some chats with the demo in Chromium, and take a screenshot.

PYTHONPATH=. python scripts/page_picture.py docs/page.png
"""

import argparse
import io
import os
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from tests.support.browser import ask, chromium, web_chat

CHATS = (
    ["Tell me a story."],
    ["How much memory do I need?"],
    ["What is speculative decoding?"],
    ["How do I get started?", "How do I use it from Python?"],
)


def screenshot(scheme: str) -> bytes:
    command = [sys.executable, "-m", "ds4mlx", "chat", "demo", "--web", "--temperature", "0", "--expert-slots", "24"]
    with web_chat(command) as (_, link), chromium() as browser:
        page = browser.new_page(viewport={"width": 1040, "height": 900}, device_scale_factor=2, color_scheme=scheme)
        page.goto(link)
        expect(page.locator("#draft")).to_be_focused()
        for questions in CHATS:
            page.get_by_role("button", name="New chat").click()
            expect(page.locator("#welcome")).to_be_visible()
            for question in questions:
                ask(page, question)
        page.mouse.move(0, 0)
        page.wait_for_timeout(1000)
        return page.screenshot()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--scheme", choices=("light", "dark"), default="dark")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(XDG_CACHE_HOME=home, XDG_CONFIG_HOME=home, XDG_DATA_HOME=home)
        picture = Image.open(io.BytesIO(screenshot(args.scheme))).convert("RGB")
    picture.quantize(256, Image.Quantize.MEDIANCUT, dither=Image.Dither.NONE).save(args.out, optimize=True)

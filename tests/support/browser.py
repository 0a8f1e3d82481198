"""The page in the system's Chromium, and `ds4mlx chat --web` as a process."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

_NAMES = "google-chrome", "chromium", "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"

expect.set_options(timeout=20_000)  # milliseconds


def chromium_path():
    return next(filter(None, map(shutil.which, _NAMES)), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium_path()) as browser:
        yield browser


@contextmanager
def web_chat(command, browser="true"):
    """Gives the process and the link that it prints, and ends it with Ctrl-C. It runs `browser` with the link."""
    environment = os.environ | {"BROWSER": str(browser)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGINT)


def send(page, text):
    expect(page.locator("#composer")).not_to_have_attribute("inert", "")
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def wait_for_reply(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def ask(page, text):
    """Send a message, and return the reply's element once it has ended and is saved."""
    send(page, text)
    wait_for_reply(page)
    return page.locator("article.assistant").last

"""The image or the file on a Mac's clipboard."""

from __future__ import annotations

import os
import re
import subprocess

from ds4mlx.attachments.contents import Attachment
from ds4mlx.attachments.sources import read_attachment
from ds4mlx.errors import InputError

_OSASCRIPT = "/usr/bin/osascript"

# A file comes first, since Finder also puts its icon on the clipboard. Pillow's ImageGrab takes that, and forks.
_SCRIPT = """
if (clipboard info for «class furl») is not {} then return POSIX path of (the clipboard as «class furl»)
return the clipboard as «class PNGf»
"""


def read_clipboard() -> Attachment:
    try:
        # With an absolute path and close_fds=False, subprocess uses posix_spawn.
        done = subprocess.run(
            [_OSASCRIPT, "-e", _SCRIPT], stdin=subprocess.DEVNULL, capture_output=True, close_fds=False, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError("The clipboard cannot be read: that takes macOS's osascript. Name a file instead.") from error
    if done.stdout.startswith(b"/"):
        return read_attachment(os.fsdecode(done.stdout.removesuffix(b"\n")))
    if image := re.search(rb"data PNGf([0-9A-F]+)", done.stdout):
        return read_attachment(bytes.fromhex(image[1].decode()), "clipboard")
    raise InputError("The clipboard holds no image and no file. Copy one first, or name a file.")

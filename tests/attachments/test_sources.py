import base64
from io import BytesIO
from urllib.parse import quote

import PIL.Image
import pytest

from ds4mlx import InputError
from ds4mlx.attachments import clipboard, image_part, read_attachment, read_attachments, read_clipboard
from ds4mlx.attachments.sources import read_data_url
from ds4mlx.images.processor import ImageProcessor
from tests.images.pictures import HEIC, SPEC, A, B, C, data_url, part

SCREENSHOT = "Screenshot 2026-10-01 at 9.41.00{}AM.png"


def test_paths_bytes_and_data_urls_keep_the_files_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.jpg").write_bytes(A)
    for source in tmp_path / "a.jpg", "~/a.jpg", A, bytearray(A), data_url(A):
        assert [image_part(source)] == read_attachment(source).parts == [part(A)]


@pytest.mark.parametrize("data", [A, C], ids=["plain", "turned and transparent"])
def test_a_pillow_image_is_the_same_picture_as_its_file(data):
    picture = PIL.Image.open(BytesIO(data))
    size = picture.size
    process = ImageProcessor(SPEC)
    assert process(read_data_url(image_part(picture)["image_url"]["url"])).ids == process(data).ids
    assert picture.size == size


def test_a_screenshots_narrow_space_may_arrive_as_a_plain_one(tmp_path):
    (tmp_path / SCREENSHOT.format("\u202f")).write_bytes(A)
    for space in "\u202f ":
        assert image_part(tmp_path / SCREENSHOT.format(space)) == part(A)
    (tmp_path / SCREENSHOT.format("\xa0")).write_bytes(B)
    with pytest.raises(InputError, match="No such file"):
        image_part(tmp_path / SCREENSHOT.format(" "))


def test_base64_is_read_as_clients_write_it():
    text = base64.b64encode(B[:-2]).decode()
    for payload in text.rstrip("="), quote(text), base64.encodebytes(B[:-2]).decode(), text.replace("+", "-"):
        assert read_data_url(f"data:;base64,{payload}") == B[:-2]
    assert read_data_url(f"data:image/png,{quote(A)}") == A


def test_a_source_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(HEIC)
    for source, words in [
        (tmp_path / "photo.jpg", r"photo\.jpg cannot be used: it is damaged"),
        (tmp_path, "Is a directory"),
        ("a\0b", "not a valid path"),
        ("https://example.invalid/a.png", "fetches nothing"),
        ("data:image/png;base64,A", "base64 data is damaged"),
        (PIL.Image.new("L", (70_000, 1)), "70,000 × 1 pixels"),
        (7, "a path, bytes or a Pillow image, not int"),
    ]:
        with pytest.raises(InputError, match=words):
            image_part(source)


@pytest.mark.parametrize("source", [BytesIO(A), part(A)])
def test_an_open_file_or_a_part_is_not_taken_for_a_list_of_images(source):
    with pytest.raises(InputError, match=f"not {type(source).__name__}"):
        read_attachments(source)


def test_the_clipboard_gives_its_image_or_its_file(tmp_path, monkeypatch):
    def holding(output):
        (tmp_path / "output").write_text(output)
        return read_clipboard()

    monkeypatch.setattr(clipboard, "_OSASCRIPT", str(osascript := tmp_path / "osascript"))
    with pytest.raises(InputError, match="takes macOS"):
        read_clipboard()
    osascript.write_text(f"#!/bin/sh\ncat '{tmp_path}/output'")
    osascript.chmod(0o700)
    (tmp_path / "b.png").write_bytes(B)
    assert holding(f"«data PNGf{A.hex().upper()}»\n").parts == [part(A)]
    assert holding(f"{tmp_path}/b.png\n").parts == [part(B)]
    with pytest.raises(InputError, match="no image and no file"):
        holding("")

"""A file's content, and not its name, decides what the model reads."""

import base64
import zipfile
from io import BytesIO

import PIL.Image
import pytest

from ds4mlx import InputError
from ds4mlx.attachments import read_attachment, user_content
from ds4mlx.attachments.contents import MAX_TEXT_BYTES
from ds4mlx.attachments.pdf import MAX_PAGES, MAX_SCANNED_PAGES
from ds4mlx.images.processor import Image
from ds4mlx.text.attachments import AttachmentOpener
from ds4mlx.text.content import plain_text
from ds4mlx.text.conversation import read_chat_messages
from tests.attachments.documents import joined, pdf, scan
from tests.images.pictures import A, part, saved
from tests.support.scripted import encode_prompt, open_tokenizer

TABLE = "name;city;price\nJosé;Zürich;5 €\nRenée;Besançon;7 €\n"
LOCKED = pdf("Secret", trailer=f"/ID[(a)(a)]/Encrypt<</Filter/Standard/V 1/R 2/P -4/O({'o' * 32})/U({'u' * 32})>>")


def text_of(data, name="a"):
    return user_content("", [read_attachment(data, name)])


def zipped():
    with zipfile.ZipFile(file := BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "<a/>")
    return file.getvalue()


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be"), ("", "cp1252")],
)
def test_a_text_is_the_same_however_it_was_saved(mark, encoding, end):
    data = (mark + TABLE.replace("\n", end)).encode(encoding)
    assert text_of(data, "a.png") == f"File: a.png\n```\n{TABLE}```\n\n"
    attachment = read_attachment(data)
    assert attachment.summary == "3 lines" and ("Windows-1252" in attachment.notice) == (encoding == "cp1252")


@pytest.mark.parametrize("text", ["Maximum iat→exp spread", "é", "BMW, GIF89a and %PDF-1.4", "┌─┐😀"])
def test_valid_utf8_is_never_taken_for_something_else(text):
    assert read_attachment(text.encode()).text == text


def test_nothing_in_a_file_or_its_name_can_close_its_fence():
    assert text_of(b"```\n````", "a\nb") == "File: a b\n`````\n```\n````\n`````\n\n"


def test_a_pdf_gives_its_text_and_its_scanned_pages_as_images():
    attachment = read_attachment(joined(pdf("One"), scan("red"), pdf("Three")), "a.pdf")
    text, image = attachment.contents
    assert "[Page 1]\nOne\n\n[Page 2]\n[Image 1 after this file shows the page.]\n\n[Page 3]\nThree" in text
    picture = PIL.Image.open(BytesIO(image.data))
    assert picture.size == (1200, 1600) and picture.getpixel((600, 800)) == pytest.approx((255, 0, 0), abs=3)
    assert attachment.summary == "3 pages, 1 scanned" and not attachment.notice


def test_the_user_is_told_of_drawings_that_the_model_does_not_get():
    assert "drawings on 2 pages" in read_attachment(pdf("One", "Two", drawing="9 9 50 50 re f")).notice


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: b"", "it is empty"),
        (zipped, "a PDF or an image"),
        (lambda: "abc".encode("utf-16-le"), "a PDF or an image"),
        (lambda: "Привет, это тестовый файл для проверки.".encode("cp1251"), "not text in UTF-8"),
        (lambda: b"a" * (MAX_TEXT_BYTES + 1), "limit is 16.0 MB"),
        (lambda: A[:-40], "cut short"),
        (lambda: b"%PDF-1.4 and no more", "damaged PDF"),
        (lambda: LOCKED, "password"),
        (lambda: pdf(""), "blank"),
        (lambda: pdf(*["a"] * (MAX_PAGES + 1)), "limit is 2,000"),
        (lambda: scan("red", MAX_SCANNED_PAGES + 1), "more than 64 scanned"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(data, cause):
    with pytest.raises(InputError, match=f"^report cannot be .*{cause}"):
        read_attachment(data(), "report")


@pytest.fixture(scope="module")
def tokenizer(v41_vision):
    return open_tokenizer(v41_vision)


def opened(tokenizer, *contents, role="user"):
    messages, _ = read_chat_messages([{"role": role, "content": content} for content in contents])
    return AttachmentOpener(tokenizer.config).open_all(messages)[0].parts


def in_each_api(data, media_type):
    encoded = base64.b64encode(data).decode()
    url = f"data:{media_type};base64,{encoded}"
    yield {"type": "file", "file": {"filename": "a", "file_data": url}}
    yield {"type": "input_file", "filename": "a", "file_data": encoded}
    yield {"type": "document", "title": "a", "source": {"type": "base64", "media_type": media_type, "data": encoded}}


@pytest.mark.parametrize("role", ["user", "tool", "system"])
@pytest.mark.parametrize(
    ("data", "media_type"), [(pdf("One"), "application/pdf"), (TABLE.encode("utf-16"), "text/csv")]
)
def test_a_file_in_a_request_is_read_as_one_on_disk(tokenizer, data, media_type, role):
    for file in in_each_api(data, media_type):
        parts = opened(tokenizer, [file, "Why?"], role=role)
        assert plain_text(parts) == user_content("Why?", [read_attachment(data, "a")])


def test_scans_and_tall_screenshots_in_a_request_become_images(tokenizer):
    file = next(in_each_api(scan("red", pages=2), "application/pdf"))
    assert [type(item) for item in opened(tokenizer, [file])] == [str, Image, Image]
    tall = saved(PIL.Image.new("L", (200, 4000)))
    assert [type(item) for item in opened(tokenizer, [part(tall)])] == [str, Image, Image, Image]
    assert [type(item) for item in opened(tokenizer, [part(tall, detail="low")])] == [Image]


def test_an_unreadable_file_is_refused_in_the_newest_message_and_a_note_in_an_older_one(tokenizer):
    file = next(in_each_api(LOCKED, "application/pdf"))
    with pytest.raises(InputError, match="a cannot be read: it is locked"):
        opened(tokenizer, [file])
    assert opened(tokenizer, [file], "Well?") == ["[A document was left out here: it is locked with a password.]"]


def test_a_python_callers_files_come_before_the_words(tokenizer, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf("One"))
    prompt = encode_prompt(tokenizer, "Why?", files=tmp_path / "a.pdf", images=[A])
    text = {"type": "text", "text": "File: a.pdf\n```\n[Page 1]\nOne\n```\n\nWhy?"}
    assert prompt.messages == [{"role": "user", "content": [part(A), text]}] and len(prompt.images) == 1

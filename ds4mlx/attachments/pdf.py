"""A PDF as text, with its scanned pages as images, by PDFium."""

from __future__ import annotations

import threading
from io import BytesIO
from typing import Any, NamedTuple

from ds4mlx.memo import caller_cache
from ds4mlx.units import counted

MAX_PAGES = 2000
MAX_SCANNED_PAGES = 64  # each takes up to 1,024 tokens

_LONG_SIDE = 1600  # pixels, at which a page about fills the largest canvas
_STAMP = 200  # characters: a scanned page may still have a page number or a line from the scanner as text
_PATH, _IMAGE, _SHADING = 2, 3, 4  # PDFium's kinds of object
_pdfium_lock = threading.Lock()  # PDFium is not thread-safe


class UnreadablePdf(Exception):
    """The error for a PDF that cannot be read. Its arguments are the reason and the remedy."""


class Pdf(NamedTuple):
    """What the model gets of a PDF."""

    pages: int
    text: str  # of all pages, each under its number
    images: list[bytes]  # a JPEG file for each scanned page
    left_out: list[str]


@caller_cache(maxsize=16)  # a client sends its documents again with every turn
def read_pdf(data: bytes) -> Pdf:
    import pypdfium2 as pdfium  # here, so that only a PDF loads the library

    with _pdfium_lock:
        try:
            with pdfium.PdfDocument(data) as document:
                return _read(document)
        except pdfium.PdfiumError as error:
            if "password" in str(error):
                raise UnreadablePdf("it is locked with a password", "Export a copy that has none.") from None
            raise UnreadablePdf("it is a damaged PDF", "Save or download it again.") from None


def _read(document: Any) -> Pdf:
    if len(document) > MAX_PAGES:
        raise UnreadablePdf(f"it has {len(document):,} pages, and the limit is {MAX_PAGES:,}", "Give a part of it.")
    sections = []
    scanned: list[int] = []
    illustrated = 0
    is_blank = True
    for number, page in enumerate(document, 1):
        text = _text(page)
        has_graphics = next(page.get_objects([_PATH, _IMAGE, _SHADING]), None) is not None
        if has_graphics and (not text or (len(text) < _STAMP and _picture_area(page) > 0.5)):
            scanned.append(number)
            text = f"[Image {len(scanned)} after this file shows the page.]"
        elif has_graphics:
            illustrated += 1
        if len(scanned) > MAX_SCANNED_PAGES:
            raise UnreadablePdf(f"it has more than {MAX_SCANNED_PAGES} scanned pages", "Give a part of it.")
        is_blank = is_blank and not text
        sections.append(f"[Page {number}]\n{text}")
        page.close()
    if is_blank:
        raise UnreadablePdf("its pages are blank", "Name a file with something in it.")
    left_out = [f"any pictures and drawings on {counted(illustrated, 'page')} with text"] if illustrated else []
    if document.get_formtype():
        left_out.append("what is typed into its form's fields")
    return Pdf(len(document), "\n\n".join(sections), [_rendered(document[number - 1]) for number in scanned], left_out)


def _text(page: Any) -> str:
    text = page.get_textpage().get_text_bounded()
    return str(text).replace("\r\n", "\n").replace("\x02", "-").strip()  # PDFium's mark for a hyphen at a line's end


def _picture_area(page: Any) -> float:
    """The part of a page that bitmaps cover."""
    boxes = (picture.get_bounds() for picture in page.get_objects([_IMAGE]))
    width, height = page.get_size()
    return float(sum((right - left) * (top - bottom) for left, bottom, right, top in boxes) / (width * height))


def _rendered(page: Any) -> bytes:
    file = BytesIO()
    page.render(scale=_LONG_SIDE / max(page.get_size())).to_pil().convert("RGB").save(file, "JPEG", quality=90)
    return file.getvalue()

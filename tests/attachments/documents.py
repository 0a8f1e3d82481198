"""Small PDF files for tests."""

from io import BytesIO

import PIL.Image
import pypdfium2


def pdf(*pages, trailer="", drawing=""):
    """A PDF with a line of text on each page. PDFium rebuilds the table of offsets that this leaves out."""
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * place} 0 R" for place in range(len(pages)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for text in pages:
        content = f"BT /F 12 Tf 20 100 Td ({text}) Tj ET {drawing}" if text else ""
        objects.append(
            f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 300 200]/Resources{font}/Contents {len(objects) + 2} 0 R>>"
        )
        objects.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{item}\nendobj\n" for number, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R{trailer}>>\n%%EOF".encode()


def scan(colour, pages=1):
    picture = PIL.Image.new("RGB", (30, 40), colour)
    file = BytesIO()
    picture.save(file, "PDF", save_all=True, append_images=[picture] * (pages - 1))
    return file.getvalue()


def joined(*files):
    document = pypdfium2.PdfDocument.new()
    for data in files:
        document.import_pages(pypdfium2.PdfDocument(data))
    file = BytesIO()
    document.save(file)
    return file.getvalue()

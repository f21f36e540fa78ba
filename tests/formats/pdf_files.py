"""Builds PDF files for tests."""

from io import BytesIO

from pypdf import PdfWriter
from pypdf.annotations import FreeText
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

INLINE_IMAGE = b"BI /W 1 /H 1 /BPC 8 /CS /G ID \x00 EI"


def build_pdf(*page_texts, extra_content=b"", annotation_text=None, user_password=None):
    writer = PdfWriter()
    font_fields = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in font_fields.items()})
    for text in page_texts:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        fonts = DictionaryObject({NameObject("/F1"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        stream.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET\n".encode() + extra_content)
        page.replace_contents(stream.flate_encode())
    if annotation_text:
        writer.add_annotation(0, FreeText(text=annotation_text, rect=(50, 50, 300, 100)))
    if user_password is not None:
        writer.encrypt(user_password, "owner-password", algorithm="AES-128")
    output = BytesIO()
    writer.write(output)
    return output.getvalue()

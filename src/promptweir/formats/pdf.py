"""PDF text extraction with pypdf, under limits on pages, decompressed size, characters and CPU time."""

import dataclasses
import logging
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from io import BytesIO
from typing import Any

import pypdf
from pypdf.errors import LimitReachedError

from promptweir.core.errors import InputTooLargeError

MAX_PDF_PAGES = 1_000
MAX_PDF_CHARS = 4_000_000
MAX_PDF_STREAM_BYTES = 8 * 2**20

_STREAM_LIMITS: dict[str, Any] = {
    field.name: MAX_PDF_STREAM_BYTES
    for field in dataclasses.fields(pypdf.Configuration)
    if field.name.endswith("_maximum_output_length")
}
_active_extraction: ContextVar["_PdfExtraction | None"] = ContextVar("pdf_extraction", default=None)


def extract_pdf_text(data: bytes, deadline: float) -> tuple[str, bool]:
    """Return the text of pages, annotations and form fields, and whether that is all of the PDF's content.

    `deadline` is a `time.thread_time()` value. Raises `InputTooLargeError` past any limit.
    """
    extraction = _PdfExtraction(deadline)
    token = _active_extraction.set(extraction)
    try:
        with pypdf.apply_configuration(jbig2dec_binary=None, **_STREAM_LIMITS):
            extraction.read_document(data)
    finally:
        _active_extraction.reset(token)
    return "\n".join(extraction.texts), extraction.is_complete


class _PdfExtraction:
    def __init__(self, deadline: float) -> None:
        self.texts: list[str] = []
        self.is_complete = True
        self._deadline = deadline
        self._char_count = 0

    def read_document(self, data: bytes) -> None:
        try:
            pages = list(pypdf.PdfReader(BytesIO(data)).pages)
        except Exception as error:  # encrypted or corrupt; pypdf raises built-in exceptions as well as its own
            self._handle_error(error)
            return
        if len(pages) > MAX_PDF_PAGES:
            raise InputTooLargeError(f"An attached PDF has more than {MAX_PDF_PAGES:,} pages. Send fewer pages.")
        for page in pages:
            try:
                self._add_text(page.extract_text(visitor_operand_before=self._visit_operator))
                for text in _extract_annotation_texts(page):
                    self._add_text(text)
                self.is_complete &= not page.images.keys()
            except Exception as error:
                self._handle_error(error)
            self._check_deadline()
        self.is_complete &= any(map(str.strip, self.texts))

    def _add_text(self, text: str) -> None:
        self.texts.append(text)
        self._char_count += len(text)
        if self._char_count > MAX_PDF_CHARS:
            raise InputTooLargeError(f"An attached PDF has more than {MAX_PDF_CHARS:,} characters. Send fewer pages.")

    def _visit_operator(self, *_: object) -> None:
        self._check_deadline()

    def _check_deadline(self) -> None:
        if time.thread_time() > self._deadline:
            raise InputTooLargeError("The attached PDFs exceed the CPU time limit for parsing. Send fewer pages.")

    def _handle_error(self, error: Exception) -> None:
        if isinstance(error, InputTooLargeError):
            raise error
        if isinstance(error, LimitReachedError):
            raise InputTooLargeError(
                f"An attached PDF exceeds a parser limit, such as {MAX_PDF_STREAM_BYTES:,} bytes in one decompressed "
                "stream. Send its text instead."
            ) from None
        self.is_complete = False


def _extract_annotation_texts(page: pypdf.PageObject) -> Iterator[str]:
    for reference in page.annotations or ():
        annotation = reference.get_object()
        for key in ("/Contents", "/V"):  # a comment's text, and a form field's value
            if key in annotation and isinstance(text := annotation[key], str):
                yield text


def _filter_log_record(_: logging.LogRecord) -> bool:
    """pypdf's warnings quote the file and mean that it skipped content. The application's own use of it still logs."""
    if extraction := _active_extraction.get():
        extraction.is_complete = False
    return extraction is None


for _module_name in [name for name in sys.modules if name.partition(".")[0] == "pypdf"]:
    logging.getLogger(_module_name).addFilter(_filter_log_record)

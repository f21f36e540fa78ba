"""Text extraction from inline attachments: text files and PDFs."""

import base64
import codecs
import hashlib
import re
import threading
import time
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from cachetools import LRUCache

from promptweir.core.errors import InputTooLargeError

MAX_ATTACHMENT_BYTES = 32 * 2**20
MAX_PDF_CPU_S = 20
"""CPU time for all uncached PDFs of one input. Compression makes file size a poor bound on parsing work."""

DATA_URL = re.compile(r"data:([\w.+-]+/[\w.+-]+)?((?: ?; ?[\w-]+(?:=[^;,\s]*)?){0,8}),", re.IGNORECASE)
_TEXT_MEDIA_TYPE = re.compile(r"text/.*|.*[/+-](json|xml|yaml|javascript)")
_BINARY_MEDIA_TYPES = ("image/", "audio/", "video/")
_PDF_HEADER_BYTES = 1024  # PDF readers accept the signature anywhere in this prefix
_PDF_CACHE_CHARS = 16 * 2**20


class AttachmentText(NamedTuple):
    text: str = ""
    is_complete: bool = False
    """False if the attachment has content that `text` lacks, such as an image or undecodable bytes."""


# A conversation resends its attachments with every turn.
_pdf_cache: LRUCache[bytes, AttachmentText] = LRUCache(_PDF_CACHE_CHARS, lambda entry: len(entry.text) + 256)
_pdf_cache_lock = threading.Lock()


class AttachmentReader:
    """Reads the attachments of one input, which share the `MAX_PDF_CPU_S` budget."""

    def __init__(self) -> None:
        self._pdf_deadline: float | None = None

    def extract_text(self, content: str | bytes, media_type: str) -> AttachmentText:
        """`content` is a data URL, base64 or raw bytes. A data URL's own media type overrides `media_type`."""
        data_url = DATA_URL.match(content) if isinstance(content, str) else None
        media_type = ((data_url and data_url[1]) or media_type).partition(";")[0].strip().lower()
        is_declared_text = bool(_TEXT_MEDIA_TYPE.fullmatch(media_type))
        if media_type.startswith(_BINARY_MEDIA_TYPES) and not is_declared_text:
            return AttachmentText()
        try:
            data = _decode_content(content, data_url)
        except ValueError:
            return AttachmentText()
        if len(data) > MAX_ATTACHMENT_BYTES:
            raise InputTooLargeError(f"An attachment is over {MAX_ATTACHMENT_BYTES:,} bytes. Send a smaller file.")
        has_pdf_signature = b"%PDF-" in data[:_PDF_HEADER_BYTES]
        if has_pdf_signature and not is_declared_text:
            pdf_text = self._extract_pdf_text(data)
            # A text file can mention the signature; only a PDF starts with it.
            if pdf_text.text or data.startswith(b"%PDF-"):
                return pdf_text
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in data and not (is_declared_text or is_utf16):
            return AttachmentText()
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
        return AttachmentText(text, is_complete="\ufffd" not in text and not has_pdf_signature)

    def _extract_pdf_text(self, data: bytes) -> AttachmentText:
        from promptweir.formats.pdf import extract_pdf_text  # keeps pypdf out of start-up

        digest = hashlib.sha256(data).digest()
        with _pdf_cache_lock:
            result = _pdf_cache.get(digest)
        if result is None:
            self._pdf_deadline = self._pdf_deadline or time.thread_time() + MAX_PDF_CPU_S
            result = AttachmentText(*extract_pdf_text(data, self._pdf_deadline))
            with _pdf_cache_lock:
                _pdf_cache[digest] = result
        return result


def _decode_content(content: str | bytes, data_url: re.Match[str] | None) -> bytes:
    if isinstance(content, bytes):
        return content
    if data_url:
        content = content[data_url.end() :]
        if not data_url[2].lower().endswith("base64"):
            return unquote_to_bytes(content)
    # Providers accept line breaks, missing padding and the URL-safe alphabet.
    encoded = unquote_to_bytes(content).translate(None, b" \t\r\n").rstrip(b"=")
    return base64.b64decode(encoded + b"=" * (-len(encoded) % 4), altchars=b"-_", validate=True)

"""Decompression of request bodies, with a limit on the decompressed size."""

import sys
import zlib

from promptweir.serve.errors import HttpError, create_invalid_request_error

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


def decompress_body(data: bytes, content_encoding: str, max_bytes: int) -> bytes:
    """Return the decompressed body. A result longer than `max_bytes` is truncated, and the caller must reject it."""
    if content_encoding not in ("gzip", "zstd"):
        message = "Content-Encoding must be gzip, zstd or absent."
        raise HttpError(415, "unsupported_media_type", message, headers={"accept-encoding": "gzip, zstd"})
    decompressor = zstd.ZstdDecompressor() if content_encoding == "zstd" else zlib.decompressobj(_GZIP_WINDOW_BITS)
    try:
        body = decompressor.decompress(data, max_bytes + 1)
        if len(body) > max_bytes or (decompressor.eof and not decompressor.unused_data):
            return body
    except (zlib.error, zstd.ZstdError):
        pass
    raise create_invalid_request_error(f"The body is not one complete {content_encoding} frame.")

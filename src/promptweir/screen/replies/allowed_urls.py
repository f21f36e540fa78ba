"""Decides which URLs a client may load by itself."""

import html
import re
from collections.abc import Collection, Iterable
from functools import cached_property

_IGNORED_CHARACTERS = re.compile(r"[\x00-\x20]+")
_EXTERNAL_URL = re.compile(
    r"[/\\]{2}|(https?|wss?|ftp|file|data|javascript):|[a-z][a-z\d+.-]*://|[^?]*\?", re.IGNORECASE
)
"""Also matches a relative URL with a query, which can pass data to a redirect on the application's own host."""
_INLINE_MEDIA = re.compile(r"data:(image/(?!svg)|audio/|video/|font/)[\w.-]+[;,]", re.IGNORECASE)
# Stricter than urllib, which finds another host than a browser does in `https://a.example\@b.example`.
_URL_HOST = re.compile(r"(?:https?:)?//([a-z\d.-]+)(?::\d+)?(?:[/?#]|\Z)", re.IGNORECASE | re.ASCII)
_URL_END = re.compile(r"[.,;:!?]*(?:[^!#$%&+,\-./0-9:;=?@A-Z_a-z~]|\Z)")
_JSON_ESCAPES = {r"\/": "/", r"\u0026": "&", r"\u003d": "="}


class AllowedUrls:
    """`hosts` are lower-case names, or patterns such as `*.example.com`."""

    def __init__(self, hosts: Collection[str], request_texts: Iterable[str]) -> None:
        self._hosts = hosts
        self._host_suffixes = tuple(host[1:] for host in hosts if host.startswith("*."))
        self._request_texts = request_texts
        self._is_in_request_by_url: dict[str, bool] = {}

    def contains_url(self, url: str) -> bool:
        url = url.strip(" \t\n")
        if _INLINE_MEDIA.match(url) or not _EXTERNAL_URL.match(_IGNORED_CHARACTERS.sub("", url)):
            return True
        if (match := _URL_HOST.match(url)) and (
            (host := match[1].lower()) in self._hosts or host.endswith(self._host_suffixes)
        ):
            return True
        if url not in self._is_in_request_by_url:
            self._is_in_request_by_url[url] = self._is_in_request(url)
        return self._is_in_request_by_url[url]

    def _is_in_request(self, url: str) -> bool:
        """A prefix of a URL does not count, because its length can encode data."""
        text, offset = self._request_text, -1
        while (offset := text.find(url, offset + 1)) >= 0:
            if _URL_END.match(text, offset + len(url)):
                return True
        return False

    @cached_property
    def _request_text(self) -> str:
        """The request as written, and with the escapes of JSON and HTML tool results decoded."""
        text = decoded_text = "\n".join(self._request_texts)
        for escape, character in _JSON_ESCAPES.items():
            decoded_text = decoded_text.replace(escape, character)
        return "\n".join(dict.fromkeys([text, decoded_text, html.unescape(decoded_text)]))

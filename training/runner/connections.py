"""Sends GET requests over connections that stay open, through any proxy and along redirects.

urllib opens a connection for each request, which for small files takes most of the time.
"""

from __future__ import annotations

import ssl
import urllib.request
from base64 import b64encode
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, unquote, urljoin, urlsplit

_TIMEOUT_SECONDS = 60
_MOST_REDIRECTS = 10


class Connections:
    """One thread's connections, by their servers."""

    def __init__(self) -> None:
        # With each, the headers for a proxy, or None if the path alone is asked for.
        self._open: dict[str, tuple[HTTPConnection, dict[str, str] | None]] = {}

    def get(self, url: str, headers: dict[str, str]) -> HTTPResponse:
        """Return the response. Before the next request, read it to its end or call `close`."""
        for _ in range(_MOST_REDIRECTS):
            response = self._ask(url, headers)
            if not (300 <= response.status < 400 and (target := response.getheader("location"))):
                return response
            response.read()
            before, url = url, urljoin(url, target)
            if url.split("/")[:3] != before.split("/")[:3]:
                # A token is for its own server alone.
                headers = {key: value for key, value in headers.items() if key != "authorization"}
        raise HTTPException("there are too many redirects")

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def _ask(self, url: str, headers: dict[str, str]) -> HTTPResponse:
        scheme, _, host, path = [*url.split("/", 3), ""][:4]
        if (server := f"{scheme}//{host}") not in self._open:
            self._open[server] = _connect(urlsplit(server))
        connection, for_proxy = self._open[server]
        if "@" in host:
            headers = headers | {"authorization": _basic(urlsplit(server))}
        target = f"/{path}" if for_proxy is None else f"{scheme}//{host.rpartition('@')[2]}/{path}"
        connection.request("GET", target, headers=headers | (for_proxy or {}))
        return connection.getresponse()


def _connect(server: SplitResult) -> tuple[HTTPConnection, dict[str, str] | None]:
    host = server.netloc.rpartition("@")[2]
    named = not urllib.request.proxy_bypass(host) and urllib.request.getproxies().get(server.scheme)
    proxy = urlsplit(named if "://" in named else f"//{named}") if named else None
    login = {"proxy-authorization": _basic(proxy)} if proxy and proxy.username else {}
    address = proxy.netloc.rpartition("@")[2] if proxy else host
    if server.scheme != "https":
        return HTTPConnection(address, timeout=_TIMEOUT_SECONDS), login if proxy else None
    connection = HTTPSConnection(address, timeout=_TIMEOUT_SECONDS, context=_certificates())
    if proxy:
        connection.set_tunnel(host, headers=login)
    return connection, None


def _basic(url: SplitResult) -> str:
    login = f"{unquote(url.username or '')}:{unquote(url.password or '')}"
    return f"Basic {b64encode(login.encode()).decode()}"


@cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()

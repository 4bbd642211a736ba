"""One server: it turns calls into HTTP requests, and replies into results, errors or retries."""

import json
import math
import os
import random
import time
import urllib.request
from typing import Any, TypeVar, cast

import httpx

from gemm_client._async_links import AsyncDirectLink, AsyncLink
from gemm_client._calls import Call
from gemm_client._errors import (
    ERRORS_BY_STATUS,
    BusyError,
    ServiceError,
    UnexpectedReplyError,
    UnreachableError,
    error_of,
)
from gemm_client._http import PROBLEM, Reply, Request, Timeouts
from gemm_client._links import DirectLink, Link
from gemm_client._sockets import Sockets

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"
CONNECT_SECONDS = 10.0
IDLE_SECONDS = 30.0  # Under the server's limit, so no request is sent on a closing connection.
LEAST_PAUSE_SECONDS = 0.05


class Endpoint:
    def __init__(
        self,
        url: str | None,
        api_key: str | None = None,
        timeout: float | None = None,
        retry_seconds: float = 0,
    ) -> None:
        self._base = _parse_url(url or os.environ.get("GEMM_URL") or DEFAULT_URL)
        self.url = str(self._base).rstrip("/")
        self._proxy = self._find_proxy()  # Now, since macOS cannot be asked after a fork.
        self._is_plain = self._base.scheme == "http" and not self._proxy
        self._root = self._base.raw_path.decode().rstrip("/")
        self.retry_seconds = retry_seconds
        self._timeouts = Timeouts(min(timeout or math.inf, CONNECT_SECONDS), timeout)
        self._headers = [(b"host", self._base.netloc)]
        key = os.environ.get("GEMM_API_KEY", "") if api_key is None else api_key
        if key := " ".join(key.split()):  # A key read from a file often ends in a newline.
            self._headers.append((b"authorization", f"Bearer {key}".encode()))

    def _transport_options(self) -> dict[str, Any]:
        """Arguments for httpx's transports, which the clients use without `httpx.Client`.

        Its cookies, redirects and URL merging would only slow a small call.
        """
        return {
            "verify": self._base.scheme == "https",  # Plain HTTP need not load certificates.
            "proxy": self._proxy,
            "limits": httpx.Limits(keepalive_expiry=IDLE_SECONDS),
        }

    def link(self) -> Link:
        return DirectLink(self._sockets()) if self._is_plain else self.transport()

    def async_link(self) -> AsyncLink:
        if self._is_plain:
            return AsyncDirectLink(self._sockets())
        return httpx.AsyncHTTPTransport(**self._transport_options())

    def transport(self) -> httpx.HTTPTransport:
        return httpx.HTTPTransport(**self._transport_options())

    def _sockets(self) -> Sockets:
        return Sockets((self._base.raw_host.decode(), self._base.port or 80), IDLE_SECONDS)

    def _find_proxy(self) -> str | None:
        direct = urllib.request.proxy_bypass(self._base.netloc.decode())
        proxy = None if direct else urllib.request.getproxies().get(self._base.scheme)
        return proxy and _with_scheme(proxy)

    def request(self, call: Call[Any]) -> Request:
        headers = [*self._headers, (b"accept", call.media_type), *call.headers]
        if call.body:
            headers.append((b"content-type", call.body_type or call.media_type))
            headers.append((b"content-length", b"%d" % sum(map(len, call.body))))
        target = f"{self._root}{call.path}{call.suffix}".encode()
        return Request(call.method, self._base, target, headers, call.body, self._timeouts)

    def pause(self, call: Call[Any], reply: Reply, started: float) -> float | None:
        """Seconds to wait before sending a request again, or None if this reply is final."""
        if ERRORS_BY_STATUS.get(reply.status) is not BusyError:
            return None
        if not call.is_repeatable and reply.headers.get("content-type") != PROBLEM:
            return None  # The service refuses before it acts, but a gateway may give up after.
        try:
            asked = max(float(reply.headers["retry-after"]), LEAST_PAUSE_SECONDS)
        except (KeyError, ValueError):
            return None  # Not the service's own: a gateway with nothing behind it, say.
        if time.monotonic() + asked <= started + self.retry_seconds:
            return asked * random.uniform(1, 1.2)  # So the refused do not all return at once.
        return None

    def read(self, call: Call[T], reply: Reply) -> T:
        status, headers, body = reply
        try:
            if not 200 <= status < 300:
                raise error_of(status, json.loads(bytes(body)))
            value = call.read(headers, body)
        except (LookupError, TypeError, ValueError):
            seen = (
                f"{self.url}{call.path} answered {status} {httpx.codes.get_reason_phrase(status)}"
            )
        else:
            return cast(T, call.finish(value)) if call.finish else value
        if status in ERRORS_BY_STATUS or status >= 500:  # A gateway speaks for the service.
            raise ERRORS_BY_STATUS.get(status, ServiceError)(seen, status)
        if httpx.codes.is_redirect(status) and "location" in headers:
            raise UnexpectedReplyError(f"{seen}, pointing to {headers['location']}")
        raise UnexpectedReplyError(f"{seen}, but not as gemm-service does; check the URL")

    def unreachable(self, error: httpx.TransportError) -> UnreachableError:
        if isinstance(error, httpx.TimeoutException):
            return UnreachableError(f"{self.url} did not answer in time")
        if isinstance(error, httpx.ConnectError):
            return UnreachableError(f"cannot connect to {self.url}: {error}")
        return UnreachableError(
            f"lost the connection to {self.url}: {str(error) or 'it was reset'}"
        )


def _with_scheme(url: str) -> str:
    return url if "://" in url else f"http://{url}"


def _parse_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(_with_scheme(text.strip()))
        url.raw_host.decode().encode("idna")  # What the resolver will do with it.
    except (httpx.InvalidURL, UnicodeError) as error:
        raise UnreachableError(f"{text!r} is not a URL: {error}") from None
    if url.userinfo:
        raise UnreachableError("the URL holds a user name; give the key as GEMM_API_KEY instead")
    plain = url.scheme in ("http", "https") and url.host and not (url.query or url.fragment)
    if not plain or not 0 <= (url.port or 0) < 2**16:
        raise UnreachableError(f"{text!r} is not a server's URL, such as {DEFAULT_URL}")
    return url

"""A polite HTTP client: one host, time-outs, few retries, a cap on size, and no secret in any message."""

import html
import os
import re
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from email.utils import parsedate_to_datetime
from ipaddress import ip_address
from itertools import takewhile
from typing import Any, NoReturn
from urllib.request import getproxies, proxy_bypass

import httpx
from tenacity import RetryCallState, Retrying, retry_if_result

from pytest_tokcheck.endpoints import framing
from pytest_tokcheck.endpoints.protocol import (
    ATTEMPTS,
    Breakdown,
    Response,
    ServerError,
    Stalled,
    Transport,
    cut_stream,
)

KEY_VARIABLE = "TOKCHECK_API_KEY"
_BUSY = (429, 502, 503, 504)
_LONGEST_WAIT = 30  # seconds of Retry-After


class Http(Transport):
    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        given = httpx.URL(url)
        self.url = str(given.copy_with(username=None, password=None, query=None, fragment=None)).rstrip("/")
        self._timeout = timeout
        key = os.environ.get(KEY_VARIABLE, "").strip()
        self._headers = {
            **({"authorization": f"Bearer {key}"} if key else {}),
            **{k.lower(): v for k, v in headers.items()},
        }
        if given.username:
            signed = next(httpx.BasicAuth(given.username, given.password).auth_flow(httpx.Request("GET", self.url)))
            self._headers["authorization"] = signed.headers["authorization"]
        self._query = given.params
        values = [*self._headers.values(), given.password, *given.params.values()]
        # A short value, such as a version, is no secret, and hiding it would change the replies.
        secrets = {word for value in values for word in (value, value.split(" ")[-1]) if len(word) >= 6}
        self._secrets = "|".join(map(_in_any_spelling, sorted(secrets, key=len, reverse=True)))
        # A redirect could carry the headers to another host.
        # llama.cpp closes a connection after a stream without saying so, so none is kept.
        limits = httpx.Limits(max_keepalive_connections=0)
        # With a transport of its own, the client uses no proxy of the environment.
        is_in_clear = given.scheme == "http" and bool(self._headers or self._query)
        direct = httpx.HTTPTransport(limits=limits) if _is_loopback(given.host) or is_in_clear else None
        self._proxy_would_read_key = is_in_clear and not _is_loopback(given.host) and _is_proxied(given)
        self._client = httpx.Client(timeout=timeout, follow_redirects=False, limits=limits, transport=direct)

    def close(self) -> None:
        self._client.close()

    def send(self, path: str, body: Mapping[str, Any] | None = None, *, stream: bool = False) -> Response:
        if self._proxy_would_read_key:
            raise ServerError(
                Breakdown.IS_BEHIND_A_PROXY,
                "give an https:// URL, or put the server's host into NO_PROXY",
            )
        retrying = Retrying(
            retry=retry_if_result(lambda answer: answer[0] in _BUSY),
            wait=_wait,
            stop=lambda state: state.attempt_number == ATTEMPTS or _wait(state) > _LONGEST_WAIT,
            retry_error_callback=_give_up,
        )
        status, headers, text = retrying(self._exchange, path, body)
        if status in (401, 403):
            refusal = Breakdown.REFUSES_THE_KEY if self._headers else Breakdown.REFUSES_REQUESTS_WITHOUT_A_KEY
            fix = f'set {KEY_VARIABLE}, or "endpoint-headers" in the settings'
            raise ServerError(refusal, fix, figure=f"status {status}")
        if 300 <= status < 400:
            raise ServerError(Breakdown.REDIRECTS, "give the final URL", figure=f"status {status}")
        return Response(framing.parse(text, status), headers)

    def _exchange(self, path: str, body: Mapping[str, Any] | None) -> tuple[int, Mapping[str, str], str]:
        """In a thread, because httpx times each read alone: headers that drip would hold that off for ever."""
        self.count_request()
        answer: Future[tuple[int, Mapping[str, str], bytes]] = Future()

        def fetch() -> None:
            try:
                answer.set_result(self._fetch(path, body, time.monotonic() + self._timeout))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=fetch, daemon=True).start()
        try:
            status, headers, data = answer.result(self._timeout)
        except (TimeoutError, httpx.TimeoutException):
            raise Stalled(self._timeout) from None
        return status, headers, self.hidden(framing.decode(data, status))

    def _fetch(
        self, path: str, body: Mapping[str, Any] | None, deadline: float
    ) -> tuple[int, Mapping[str, str], bytes]:
        method, answered = "GET" if body is None else "POST", False
        try:
            with self._client.stream(
                method, self.url + path, json=body, headers=self._headers, params=self._query
            ) as response:
                answered = True
                data = framing.gather(takewhile(lambda _: time.monotonic() < deadline, response.iter_bytes()))
        except httpx.TimeoutException:
            raise
        except (httpx.HTTPError, UnicodeError) as error:
            if answered:
                raise cut_stream() from None
            is_ours = isinstance(error, httpx.LocalProtocolError | UnicodeError)
            detail = "a header is not valid" if is_ours else self.hidden(f"{type(error).__name__}: {error}")[:300]
            hung_up = isinstance(error, httpx.RemoteProtocolError)
            fix = f"see in its log whether it crashed on {path}" if hung_up else "start it, or correct the URL"
            raise ServerError(Breakdown.CANNOT_BE_REACHED, fix, detail) from None
        if time.monotonic() >= deadline:
            raise TimeoutError
        return response.status_code, response.headers, data

    def hidden(self, text: str) -> str:
        """Servers echo keys in their errors."""
        return re.sub(self._secrets, "(hidden)", text) if self._secrets else text


def _in_any_spelling(secret: str) -> str:
    """A pattern for it as JSON, JSON inside JSON, a URL or HTML may write it."""

    def spellings(char: str) -> str:
        code = ord(char)
        escaped = (
            rf"\\+u{code:04x}",
            "".join(f"%(?:25)*{byte:02x}" for byte in char.encode()),
            f"&#0*{code};",
            f"&#x0*{code:x};",
        )
        return rf"(?:\\*{re.escape(char)}|(?i:{'|'.join((*escaped, re.escape(html.escape(char))))}))"

    return "".join(char if char.isalnum() and char.isascii() else spellings(char) for char in secret)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return (address := ip_address(host)).is_loopback or address.is_unspecified
    return f".{host.lower()}".endswith(".localhost")


def _is_proxied(url: httpx.URL) -> bool:
    proxies = getproxies()
    return bool(proxies.get("http") or proxies.get("all")) and not proxy_bypass(url.netloc.decode())


def _retry_after(value: str | None, default: float) -> float:
    with suppress(TypeError, ValueError):
        return max(0.0, float(value))  # type: ignore[arg-type]
    with suppress(TypeError, ValueError):
        return max(0.0, parsedate_to_datetime(value or "").timestamp() - time.time())
    return default


def _wait(state: RetryCallState) -> float:
    assert state.outcome
    return _retry_after(state.outcome.result()[1].get("retry-after"), state.attempt_number / 2)


def _give_up(state: RetryCallState) -> NoReturn:
    assert state.outcome
    status, _, text = state.outcome.result()
    figure = f"status {status}, {state.attempt_number} tries"
    raise ServerError(Breakdown.IS_BUSY_OR_DOWN, "run again later", text[:200], figure=figure)

"""A polite HTTP client: one host, time-outs, few retries, a cap on size, and no secret in any message."""

import base64
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

import httpx

from pytest_tokcheck.core.errors import first_line
from pytest_tokcheck.endpoints import framing
from pytest_tokcheck.endpoints.protocol import ATTEMPTS, Response, ServerError, Transport, cut_stream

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
            self._headers["authorization"] = (
                "Basic " + base64.b64encode(f"{given.username}:{given.password}".encode()).decode()
            )
        self._query = given.params
        values = [*self._headers.values(), given.password, *given.params.values()]
        secrets = {
            form for value in values for word in (value, value.split(" ")[-1]) for form in (word, quote(word, safe=""))
        }
        # A short value, such as a version, is no secret, and hiding it would change the replies.
        self._secrets = sorted((secret for secret in secrets if len(secret) >= 6), key=len, reverse=True)
        # A redirect could carry the headers to another host.
        # llama.cpp closes a connection after a stream without saying so, so none is kept.
        self._client = httpx.Client(
            timeout=timeout, follow_redirects=False, limits=httpx.Limits(max_keepalive_connections=0)
        )

    def close(self) -> None:
        self._client.close()

    def send(self, path: str, body: Mapping[str, Any] | None = None, *, stream: bool = False) -> Response:
        for attempt in range(1, ATTEMPTS + 1):
            status, headers, text = self._exchange(path, body)
            wait = _retry_after(headers.get("retry-after"), attempt / 2)
            if status not in _BUSY:
                break
            if attempt == ATTEMPTS or wait > _LONGEST_WAIT:
                raise ServerError(f"is busy or down (status {status}, {attempt} tries)", "run again later", text[:200])
            time.sleep(wait)
        if status in (401, 403):
            fix = f'set {KEY_VARIABLE}, or "endpoint-headers" in the settings'
            raise ServerError(
                f"refuses {'the key' if self._headers else 'requests without a key'} (status {status})", fix
            )
        if 300 <= status < 400:
            raise ServerError(f"redirects (status {status}), which is not followed", "give the final URL")
        return Response(framing.parse(text, status), headers)

    def _exchange(self, path: str, body: Mapping[str, Any] | None) -> tuple[int, Mapping[str, str], str]:
        self.count_request()
        method, answered = "GET" if body is None else "POST", False
        try:
            with self._client.stream(
                method, self.url + path, json=body, headers=self._headers, params=self._query
            ) as response:
                answered = True
                data = framing.gather(self._in_time(response.iter_bytes()))
        except httpx.TimeoutException:
            raise ServerError(
                f"stalls: no answer within {self._timeout:g} seconds", 'see its load, or raise "endpoint-timeout"'
            ) from None
        except (httpx.HTTPError, UnicodeError) as error:
            if answered:
                raise cut_stream() from None
            detail = (
                "a header is not valid"
                if isinstance(error, httpx.LocalProtocolError | UnicodeError)
                else self._hidden(first_line(error))
            )
            raise ServerError("cannot be reached", "start it, or correct the URL", detail) from None
        return response.status_code, response.headers, self._hidden(data.decode(errors="replace"))

    def _in_time(self, parts: Iterator[bytes]) -> Iterator[bytes]:
        """Keep-alive comments would hold a read time-out off for ever."""
        deadline = time.monotonic() + self._timeout
        for part in parts:
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("the whole reply took too long")
            yield part

    def _hidden(self, text: str) -> str:
        """Servers echo keys in their errors."""
        return re.sub("|".join(map(re.escape, self._secrets)), "(hidden)", text) if self._secrets else text


def _retry_after(value: str | None, default: float) -> float:
    with suppress(TypeError, ValueError):
        return max(0.0, float(value))  # type: ignore[arg-type]
    with suppress(TypeError, ValueError):
        return max(0.0, parsedate_to_datetime(value or "").timestamp() - time.time())
    return default

"""Sends HTTP requests to one provider within its rate limit. No error message contains the API key."""

import json
import re
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from otel_stopreason._cli.tokens.providers import Target
from otel_stopreason._errors import InputError, StopReasonError, sanitize_text

MAX_ATTEMPTS = 8  # The backoff delays total 127 s, which spans two per-minute rate limit windows.
MAX_DELAY_SECONDS = 120
_REQUEST_TIMEOUT = urllib3.Timeout(connect=15, read=180)
# Requests with these statuses are not billed. Other failed requests may be billed.
_RETRYABLE_STATUSES = (429, 503, 529)
_UNSUPPORTED_STATUSES = (400, 404, 405, 422, 501)
_CAP_TOO_LOW_PATTERN = re.compile(rb"output limit was reached|_tokens.{0,40}below minimum value")


class UnsupportedRequestError(InputError):
    """The server rejects this type of request. Another counting method may succeed."""


class CapTooLowError(InputError):
    """The server rejects the request's output cap, as OpenAI does for reasoning models."""


class RequestCancelledError(StopReasonError):
    """The request was not sent, because another provider failed or the user interrupted the command."""


class HttpClient:
    """Posts JSON to one target, one request at a time."""

    def __init__(
        self, target: Target, per_minute: int | None, cancelled: Event, notify: Callable[[str], None]
    ) -> None:
        self._target, self._cancelled, self._notify = target, cancelled, notify
        self._interval_seconds = 60 / per_minute if per_minute else 0
        self._next_request_time = 0.0
        self._pool = create_pool(target.url)

    def post_json(self, url: str, document: dict[str, Any]) -> bytes:
        """Return the body of a 2xx response, retrying while the server is overloaded or rate limited."""
        for attempt in range(1, MAX_ATTEMPTS + 1):
            response = self._send_request(url, json.dumps(document).encode())
            if 200 <= response.status < 300:
                return bytes(response.data)
            is_retryable = (
                response.status in _RETRYABLE_STATUSES and b"insufficient_quota" not in response.data
            )
            if not is_retryable or attempt == MAX_ATTEMPTS:
                break
            delay_seconds = _parse_retry_after(response) or 2 ** (attempt - 1)
            if delay_seconds > MAX_DELAY_SECONDS:
                raise InputError(
                    f"HTTP {response.status}: Retry-After is {delay_seconds:.0f} s, above the limit of "
                    f"{MAX_DELAY_SECONDS} s; run the command again later"
                )
            self._notify(f"{self._target.label}: HTTP {response.status}; waiting {delay_seconds:.3g} s")
            self._next_request_time = max(self._next_request_time, time.monotonic() + delay_seconds)
        message = f"HTTP {response.status} from {urlsplit(url).path}{self._describe_error(response)}"
        if response.status not in _UNSUPPORTED_STATUSES:
            raise InputError(message)
        if _CAP_TOO_LOW_PATTERN.search(response.data):
            raise CapTooLowError(message)
        raise UnsupportedRequestError(message)

    def _send_request(self, url: str, body: bytes) -> Any:
        if self._cancelled.wait(max(0, self._next_request_time - time.monotonic())):
            raise RequestCancelledError
        self._next_request_time = time.monotonic() + self._interval_seconds
        try:
            # `retries=False` also disables redirects, which would send the key and text to another host.
            return self._pool.request(
                "POST",
                url,
                body=body,
                headers=self._target.build_headers(),
                retries=False,
                timeout=_REQUEST_TIMEOUT,
            )
        except urllib3.exceptions.HTTPError as error:
            raise InputError(f"no response from {urlsplit(url).netloc} ({type(error).__name__})") from None

    def _describe_error(self, response: Any) -> str:
        """Return the server's error message, without any word that contains four characters of the key."""
        key = self._target.key
        if response.status in (401, 403):  # Authentication errors often quote part of the key.
            return ": the API key was rejected" if key else ": an API key is required; add key=VARIABLE"
        try:
            document = json.loads(response.data)
            error = document.get("error", document)
            message = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, AttributeError, KeyError):
            return ""
        key_fragments = {key[offset : offset + 4] for offset in range(max(1, len(key) - 3))} - {""}
        words = [
            "[redacted]" if any(fragment in word for fragment in key_fragments) else word
            for word in message[:2000].split()
        ]
        return ": " + sanitize_text(" ".join(words))


def _parse_retry_after(response: Any) -> float | None:
    with suppress(urllib3.exceptions.InvalidHeader):
        value = response.headers.get("retry-after", "").strip()
        if re.fullmatch(r"\d+(\.\d+)?", value):
            return float(value)
        return urllib3.Retry().parse_retry_after(value)
    return None


def create_pool(url: str) -> urllib3.PoolManager:
    """Return a connection pool for `url` that uses the proxy environment variables, except for loopback."""
    url_parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(url_parts.scheme) or proxies.get("all")
    if not proxy or url_parts.hostname in ("localhost", "127.0.0.1", "::1") or proxy_bypass(url_parts.netloc):
        return urllib3.PoolManager()
    try:
        proxy_url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=proxy_url.auth and unquote(proxy_url.auth))
        return urllib3.ProxyManager(proxy_url._replace(auth=None).url, proxy_headers=headers)
    except (urllib3.exceptions.HTTPError, ValueError):
        raise InputError(
            f"the proxy environment variable ({url_parts.scheme}_proxy or all_proxy) "
            "must be an http or https URL"
        ) from None

"""Redacts credentials from the spans of opentelemetry-instrumentation-httpx.

That package is a dependency, so `opentelemetry-instrument` enables it. Its spans contain the URL, where
some providers take the API key, and exception messages, which quote invalid headers.
"""

import re
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import unquote_plus, urlsplit

from opentelemetry import trace
from opentelemetry.trace import Status

from otel_stopreason._instrumentation.error_reporting import ErrorReporter
from otel_stopreason._instrumentation.interrupts import reraise_interrupt
from otel_stopreason._instrumentation.options import Options
from otel_stopreason._instrumentation.patching import Arguments, Keywords, Patcher
from otel_stopreason._protocol.routing import Router

REDACTED = "REDACTED"
UNREDACTED_PARAMETERS = frozenset({"api-version", "alt", "$alt", "beta", "stream", "starting_after"})
"""The query parameters whose values stay in the URL of an LLM request."""

_MODULE_NAME = "opentelemetry.instrumentation.httpx"
_CREDENTIAL_NAME = re.compile(
    r"(?:(?i:(?:\b|_|api)(?:key|token|secret|password))|Key|Token|Secret|Password)\]?$"
)
_CREDENTIAL_HEADERS = frozenset({"authorization", "proxy-authorization", "cookie"})
_USERINFO_PATTERN = re.compile(r"(?<=://)[^/?#]*@")
_URL_AFTER_SCHEME = re.compile(r"""://\S*[^\s'",)]""")
_BYTES_LITERAL = re.compile(r"""\bb(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")""")
_VALUE_PART = re.compile(r"[\w.+/~%@!#$^&*-]{4,}", re.ASCII)
"""A run of characters that neither `repr` nor the splitting of a header value changes."""
_MIN_UNDELIMITED_LENGTH = 8
"""A shorter part is redacted only at the end of a word, since it could occur in unrelated text."""

_redirect_target: ContextVar[tuple[str | None, str] | None] = ContextVar("stopreason.redirect", default=None)
"""The host and path to which an LLM request was last redirected."""


def install(patcher: Patcher, options: Options) -> None:
    """Hook the httpx instrumentation when it is imported. `options.excluded_urls` are redacted too."""
    redactor = _Redactor(Router(options.paths, {}, ()), patcher.errors)

    def patch_url(module: ModuleType) -> None:
        patcher.wrap(module, "_set_http_url", redactor.wrap_set_url)

    def patch_exceptions(module: ModuleType) -> None:
        # The hooked function receives the request, and runs while the HTTP span is current.
        patcher.wrap(module, "_inject_propagation_headers", redactor.wrap_inject_headers)

    def patch_redirects(module: ModuleType) -> None:
        patcher.wrap(module._client.BaseClient, "_build_redirect_request", redactor.wrap_build_redirect)

    # Separate hooks, so that each stays enabled if the target of another is missing.
    patcher.on_import(_MODULE_NAME, patch_url)
    patcher.on_import(_MODULE_NAME, patch_exceptions)
    patcher.on_import("httpx", patch_redirects)
    patcher.on_import("httpx2", patch_redirects)


def redact_url(url: str, *, is_llm_request: bool) -> str:
    """Return `url` without userinfo, and without the query values that may be credentials."""
    url, hash_sign, fragment = _USERINFO_PATTERN.sub(f"{REDACTED}:{REDACTED}@", url, 1).partition("#")
    base_url, question_mark, query = url.partition("?")
    parameters = [_redact_parameter(parameter, is_llm_request) for parameter in query.split("&")]
    fragment = REDACTED if fragment and is_llm_request else fragment
    return base_url + question_mark + "&".join(parameters) + hash_sign + fragment


def _redact_parameter(parameter: str, is_llm_request: bool) -> str:
    name, _, value = parameter.partition("=")
    decoded_name = unquote_plus(name)
    if is_llm_request:
        # A second "?" results from appending a query string to a URL that already has one.
        is_secret = decoded_name not in UNREDACTED_PARAMETERS or "?" in value
        if is_secret and name and not value.strip("="):  # The name may be a token with Base64 padding.
            return REDACTED
    else:
        is_secret = bool(_CREDENTIAL_NAME.search(decoded_name))
    return f"{name}={REDACTED}" if is_secret and value else parameter


def redact_values(text: str, values: Iterable[str]) -> str:
    """Return `text` without any of `values`, including their escaped forms and their parts."""
    value_parts = {part for value in values for part in _VALUE_PART.findall(value)}
    for part in sorted(value_parts, key=len, reverse=True):
        is_short = len(part) < _MIN_UNDELIMITED_LENGTH
        text = re.sub(re.escape(part) + (r"(?!\w)" if is_short else ""), REDACTED, text)
    return text


class _Redactor:
    """Wraps functions of httpx and its instrumentation. On an internal error, it redacts the entire value."""

    def __init__(self, router: Router, errors: ErrorReporter) -> None:
        self._router, self._errors = router, errors

    def wrap_set_url(self, wrapped: Any, _instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Wrap `_set_http_url(attributes, url, mode)`."""
        redacted_args = [
            self._redact_url(args[0], argument) if isinstance(argument, str) else argument
            for argument in args
        ]
        return wrapped(*redacted_args, **kwargs)

    def _redact_url(self, attributes: Any, url: str) -> str:
        if "?" not in url and "@" not in url and "#" not in url:
            return url
        try:
            method = attributes.get("http.request.method") or attributes.get("http.method") or "POST"
            return redact_url(url, is_llm_request=self._is_llm_request(method, url))
        except Exception as error:
            self._errors.report_error("span", error)
            return REDACTED

    def _is_llm_request(self, method: str, url: str) -> bool:
        url_parts = urlsplit(url)
        return (url_parts.hostname, url_parts.path) == _redirect_target.get() or bool(
            self._router.route(
                method, url_parts.scheme, url_parts.hostname or "", url_parts.port, url_parts.path
            )
        )

    def wrap_build_redirect(self, wrapped: Any, _instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Wrap `_build_redirect_request(request, response)`. The new URL often keeps the query."""
        redirect_request = wrapped(*args, **kwargs)
        try:
            if self._is_llm_request(args[0].method, str(args[0].url)):
                url_parts = urlsplit(str(redirect_request.url))
                _redirect_target.set((url_parts.hostname, url_parts.path))
        except Exception as error:
            self._errors.report_error("span", error)
        return redirect_request

    def wrap_inject_headers(self, wrapped: Any, _instance: Any, args: Arguments, kwargs: Keywords) -> Any:
        """Wrap `_inject_propagation_headers(headers, transport_args, ...)`."""
        try:
            span = trace.get_current_span()
            if span.is_recording():
                request = args[1][0]
                redact_text = partial(self._redact_text, request.method, request.url, request.headers)
                # A weak proxy, so that the span does not become part of a reference cycle.
                span_proxy = weakref.proxy(span)
                vars(span).update(
                    record_exception=partial(
                        _record_exception, type(span).record_exception, span_proxy, redact_text
                    ),
                    set_status=partial(_set_status, type(span).set_status, span_proxy, redact_text),
                )
        except Exception as error:
            self._errors.report_error("span", error)
        return wrapped(*args, **kwargs)

    def _redact_text(self, method: str, url: Any, headers: Any, text: str) -> str:
        try:
            is_llm_request = self._is_llm_request(method, str(url))
            sensitive_values = [url.username, url.password, url.userinfo.decode()]
            for name, value in headers.multi_items():
                is_credential = name in _CREDENTIAL_HEADERS or _CREDENTIAL_NAME.search(name)
                if is_credential or (is_llm_request and name != "host"):
                    sensitive_values.append(value)
            for parameter in url.query.decode().split("&"):
                if _redact_parameter(parameter, is_llm_request) != parameter:
                    value = parameter.rstrip("=").split("=", 1)[-1]
                    sensitive_values += value, unquote_plus(value)
            # Chained exceptions can quote other requests. h11 and h2 quote an invalid header as bytes.
            text = _URL_AFTER_SCHEME.sub(self._redact_quoted_url, _BYTES_LITERAL.sub(REDACTED, text))
            return redact_values(text, sensitive_values)
        except Exception as error:
            self._errors.report_error("span", error)
            return REDACTED

    def _redact_quoted_url(self, match: re.Match[str]) -> str:
        try:
            is_llm_request = self._is_llm_request("POST", f"https{match[0]}")
        except ValueError as error:  # The URL has an invalid host or port.
            reraise_interrupt(error)
            is_llm_request = True
        return redact_url(match[0], is_llm_request=is_llm_request)


def _record_exception(
    original: Any,
    span: Any,
    redact: Callable[[str], str],
    exception: BaseException,
    attributes: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    redacted_attributes = {
        "exception.message": redact(str(exception)),
        "exception.stacktrace": redact("".join(traceback.format_exception(exception))),
    }
    original(span, exception, {**redacted_attributes, **(attributes or {})}, *args, **kwargs)


def _set_status(
    original: Any, span: Any, redact: Callable[[str], str], status: Any, description: str | None = None
) -> None:
    if isinstance(status, Status) and status.description:
        status = Status(status.status_code, redact(status.description))
    original(span, status, description and redact(description))

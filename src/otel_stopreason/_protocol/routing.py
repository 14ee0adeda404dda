"""Maps a URL to the dialect and the provider of the generation that it may request."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from urllib.parse import unquote

import msgspec

from otel_stopreason._protocol.dialects import load_dialects
from otel_stopreason._protocol.dialects.base import DetectionRule, Dialect, PathRule

_DEFAULT_PORTS = (80, 443)
_CANCEL_SUFFIX = "/cancel"


class Route(msgspec.Struct, frozen=True, eq=False):
    """The dialect, provider and settings derived from a request URL. Hashed by identity, as a cache key."""

    dialect: Dialect
    detection_rule: DetectionRule
    provider: str
    host: str
    model: str | None = None
    """The model named in the path."""
    stream: bool = False
    known_server: bool = False
    """The address belongs to a provider."""
    port: int | None = None


class Router:
    """Routes by path suffix. The dialects are imported when the first request is routed.

    `paths` maps additional suffixes to dialect names, and `providers` maps `host` or `host:port` to names.
    """

    def __init__(
        self, paths: Mapping[str, str], providers: Mapping[str, str], excluded_urls: Sequence[re.Pattern[str]]
    ) -> None:
        self._paths, self._providers, self._excluded_urls = paths, providers, excluded_urls
        self.route = lru_cache(512)(self._find_route)
        """Return the `Route` for `(method, scheme, host, port, path)`, or None."""

    @cached_property
    def _rules(self) -> list[tuple[PathRule, Dialect]]:
        """In order of precedence: configured paths, longer suffixes, then registry order."""
        dialects = load_dialects()
        built_in_rules = [(rule, dialect) for dialect in dialects.values() for rule in dialect.paths]
        configured_rules = [(PathRule(suffix), dialects[name]) for suffix, name in self._paths.items()]
        return configured_rules + sorted(built_in_rules, key=lambda pair: -len(pair[0].suffix))

    @cached_property
    def _suffixes(self) -> tuple[str, ...]:
        return (
            *(rule.suffix + trailing_slash for trailing_slash in ("", "/") for rule, _ in self._rules),
            _CANCEL_SUFFIX,
        )

    @cached_property
    def _job_dialects(self) -> dict[str, Dialect]:
        return {
            dialect.job_collection: dialect for dialect in load_dialects().values() if dialect.job_collection
        }

    def may_match(self, method: str, path: str) -> bool:
        """Return False if `route` would return None. Most non-LLM requests run only this check."""
        if method == "POST":
            return path.endswith(self._suffixes)
        return method == "GET" and self._find_job_dialect(path.removesuffix("/")) is not None

    def _find_job_dialect(self, path: str) -> Dialect | None:
        """Return the dialect if `path` ends in `/{job collection}/{id}`."""
        return self._job_dialects.get(path.rpartition("/")[0].rpartition("/")[2])

    def _find_route(self, method: str, scheme: str, host: str, port: int | None, path: str) -> Route | None:
        host = host.strip("[]")  # Some clients keep the brackets of an IPv6 address.
        url_host = f"[{host}]" if ":" in host else host
        port = port or (443 if scheme in ("https", "wss") else 80)
        authority = url_host if port in _DEFAULT_PORTS else f"{url_host}:{port}"
        if any(pattern.search(f"{scheme}://{authority}{path}") for pattern in self._excluded_urls):
            return None
        path = path.removesuffix("/")
        provider = self._find_provider(host, (f"{url_host}:{port}", url_host), path)
        is_job_request = (method == "POST") == path.endswith(_CANCEL_SUFFIX)
        if is_job_request and (dialect := self._find_job_dialect(path.removesuffix(_CANCEL_SUFFIX))):
            return Route(
                dialect, DetectionRule.JOB, provider or dialect.default_provider or host, host, port=port
            )
        for rule, dialect in self._rules if method == "POST" else ():
            if path.endswith(rule.suffix) and re.search(rule.required_pattern, path):
                model_match = re.search(dialect.model_pattern, path) if dialect.model_pattern else None
                return Route(
                    dialect,
                    rule.detection_rule,
                    # The provider name of an unknown server is its host, even if it is OpenAI-compatible.
                    provider or dialect.default_provider or host,
                    host,
                    model=unquote(model_match[model_match.lastindex or 0]) if model_match else None,
                    stream="stream" in rule.suffix.lower(),
                    known_server=provider is not None or port == dialect.default_port,
                    port=port,
                )
        return None

    def _find_provider(self, host: str, authorities: tuple[str, ...], path: str) -> str | None:
        providers = [provider for dialect in load_dialects().values() for provider in dialect.providers]
        names_by_domain = {domain: provider.name for provider in providers for domain in provider.domains}
        names_by_domain.update(self._providers)
        host_labels = host.split(".")
        for address in (
            *authorities,
            *(".".join(host_labels[start_index:]) for start_index in range(len(host_labels))),
        ):
            if address in names_by_domain:
                return names_by_domain[address]
        matching_names = (
            provider.name
            for provider in providers
            if provider.url_pattern and re.search(provider.url_pattern, host + path)
        )
        return next(matching_names, None)

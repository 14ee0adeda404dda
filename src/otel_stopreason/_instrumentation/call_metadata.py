"""Collects the metadata of a call: its endpoint, configured cap and call site."""

import sys
from functools import lru_cache
from typing import Any

import msgspec
from opentelemetry import trace

from otel_stopreason._instrumentation.call_site import CallSite, CallSiteFinder
from otel_stopreason._instrumentation.error_reporting import ErrorReporter
from otel_stopreason._instrumentation.options import Options
from otel_stopreason._instrumentation.scopes import Watcher, current_route, get_endpoint_scope
from otel_stopreason._protocol.outcome import CallMetadata
from otel_stopreason._protocol.state import Request

MAX_CACHED_ENDPOINTS = 1024
_OWN_FRAME_COUNT = 6
"""The minimum number of this package's frames from a client hook to `collect_metadata`, which are skipped."""


class CallOrigin(msgspec.Struct, gc=False):
    """The request that started a generation, and its caller's metadata."""

    request: Request
    metadata: CallMetadata
    watchers: tuple[Watcher, ...]
    call_site: CallSite | None


class MetadataCollector:
    """Reads the context variables, the configuration file and the stack."""

    def __init__(self, options: Options, errors: ErrorReporter) -> None:
        self._options, self._errors = options, errors
        self.call_sites = CallSiteFinder()
        self._get_configured_cap = lru_cache(MAX_CACHED_ENDPOINTS)(self._find_configured_cap)

    def collect_metadata(self, provider: str) -> tuple[CallMetadata, CallSite | None, Any]:
        """Return the metadata and the call site of a call that starts now, and its asyncio task, if any."""
        if scope := get_endpoint_scope():
            settings = scope.settings
            metadata = CallMetadata(provider, settings.name, settings.cap, settings.prompt_version)
        else:
            metadata = CallMetadata(provider)
        call_site = task = None
        try:
            if not scope and (route_scope := current_route.get()):
                metadata.endpoint = route_scope.get_name()
            if metadata.endpoint and metadata.configured_cap is None:
                metadata.configured_cap = self._get_configured_cap(metadata.endpoint)
            # The outcome is not known yet, but a stream may be read from another stack.
            call_site, task = self.call_sites.find_call_site(sys._getframe(_OWN_FRAME_COUNT))
        except Exception as error:
            self._errors.report_error("endpoint", error)
        return metadata, call_site, task

    def _find_configured_cap(self, endpoint: str) -> int | None:
        config = self._options.config
        return config.find_endpoint(endpoint, self._get_service_name() if config.services else None).cap

    def _get_service_name(self) -> str | None:
        """Return `service.name` of the tracer provider's resource, or else of the environment."""
        from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector

        provider = self._options.tracer_provider or trace.get_tracer_provider()
        resource = getattr(provider, "resource", None) or OTELResourceDetector().detect()
        name = resource.attributes.get(SERVICE_NAME)
        return None if name is None else str(name)

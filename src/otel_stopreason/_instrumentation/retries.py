"""Links a call to the truncated generation that it retries or continues.

A false link suppresses an alert, so a link requires three conditions: the same unit of work, a short
delay, and a request that matches. Requests are compared by digests, which never leave this module.
"""

from collections import deque
from collections.abc import Callable
from threading import RLock
from time import monotonic
from typing import NamedTuple

import msgspec

from otel_stopreason._generation import Cause, Generation
from otel_stopreason._instrumentation.work_unit import WorkUnit
from otel_stopreason._protocol.json_decoding import Json
from otel_stopreason._protocol.request_comparison import (
    RequestDigest,
    ResponseDigest,
    digest_request,
    digest_response,
    is_continuation,
    is_retry,
)
from otel_stopreason._protocol.routing import Route
from otel_stopreason._protocol.state import Request, ResponseState

MAX_DELAY_SECONDS = 60.0
"""The maximum delay before a retry within one HTTP request or Celery task, or after a failed retry."""
MAX_UNSCOPED_DELAY_SECONDS = 5.0
"""The maximum retry delay outside a request or task, where a later call may be user-initiated."""
MAX_UNSCOPED_CONTINUATION_DELAY_SECONDS = 2.0
"""The maximum continuation delay. Automatic continuations have no backoff; manual ones are slower."""
MAX_TRUNCATIONS = 2048
MAX_TRUNCATIONS_PER_UNIT = 64
MAX_CHAIN_LENGTH = 16

# A higher cap does not help with these causes, so a retry changes other settings.
_CAP_INDEPENDENT_CAUSES = (Cause.REPETITION, Cause.REASONING_BUDGET)


class RequestFingerprint(NamedTuple):
    """The digests of a request body, for comparison with another request."""

    digest: RequestDigest | None
    """The request digest, or None if the request cannot be linked."""
    body_hash: int | None


def compute_fingerprint(route: Route, body: Json | None) -> RequestFingerprint:
    """Return the fingerprint of `body`, in a time that is linear in its size."""
    digest = digest_request(route, body)
    return RequestFingerprint(digest, digest and hash(body if isinstance(body, bytes) else repr(body)))


class Truncation(msgspec.Struct, eq=False):
    """A truncated generation that may still be retried."""

    generation: Generation
    unit: WorkUnit
    request_digest: RequestDigest
    response_digest: ResponseDigest
    body_hash: int | None
    deadline: float
    continuation_deadline: float
    unrecovered_generations: list[Generation]
    """This generation and the earlier ones in its chain of retries, until one retry ends normally."""


class RetryTracker:
    """The recent truncations. While there are none, a call costs one truth test of `truncations`."""

    def __init__(self) -> None:
        self.truncations: deque[Truncation] = deque()
        self._by_unit: dict[WorkUnit, list[Truncation]] = {}
        self._lock = RLock()

    def find_truncation(
        self, unit: WorkUnit, request: Request, get_fingerprint: Callable[[], RequestFingerprint]
    ) -> Truncation | None:
        """Return the latest truncation that this request retries or continues.

        Outside a framework request, a task or thread that sends any other request is processing another
        item or user, so its truncations expire.
        """
        now = monotonic()
        with self._lock:
            self._evict_oldest_truncations(now)
            candidate_truncations = [
                truncation for truncation in self._by_unit.get(unit, ()) if truncation.deadline >= now
            ]
        for earlier_truncation in reversed(candidate_truncations):
            if _matches_truncation(earlier_truncation, request, get_fingerprint, now):
                return earlier_truncation
        if not unit.is_request:
            for earlier_truncation in candidate_truncations:
                earlier_truncation.deadline = 0
        return None

    def add_truncation(
        self,
        generation: Generation,
        retried: Truncation | None,
        unit: WorkUnit,
        fingerprint: RequestFingerprint,
        state: ResponseState,
    ) -> None:
        """Store a truncated generation. Replaces `retried`, its predecessor in the retry chain."""
        if fingerprint.digest is None:
            return
        now = monotonic()
        truncation = Truncation(
            generation,
            unit,
            fingerprint.digest,
            digest_response(state),
            fingerprint.body_hash,
            now + (MAX_DELAY_SECONDS if unit.is_request else MAX_UNSCOPED_DELAY_SECONDS),
            now + (MAX_DELAY_SECONDS if unit.is_request else MAX_UNSCOPED_CONTINUATION_DELAY_SECONDS),
            [*self.claim_chain(retried)[1 - MAX_CHAIN_LENGTH :], generation],
        )
        self._insert_truncation(truncation, now)

    def renew_truncation(self, truncation: Truncation) -> None:
        """Extend the deadlines after a failed retry, which the SDK may send again after a backoff."""
        if truncation.unrecovered_generations:
            now = monotonic()
            truncation.deadline = truncation.continuation_deadline = now + MAX_DELAY_SECONDS
            self._insert_truncation(truncation, now)  # The truncation may have been evicted during the retry.

    def _insert_truncation(self, truncation: Truncation, now: float) -> None:
        with self._lock:
            self.truncations.append(truncation)
            unit_truncations = self._by_unit.setdefault(truncation.unit, [])
            unit_truncations.append(truncation)
            del unit_truncations[:-MAX_TRUNCATIONS_PER_UNIT]
            self._evict_oldest_truncations(now)

    def claim_chain(self, truncation: Truncation | None) -> list[Generation]:
        """Remove and return the unrecovered generations of `truncation`. Each is returned only once."""
        if truncation is None:
            return []
        with self._lock:
            generations, truncation.unrecovered_generations, truncation.deadline = (
                truncation.unrecovered_generations,
                [],
                0,
            )
        return generations

    def _evict_oldest_truncations(self, now: float) -> None:
        truncations = self.truncations
        while truncations and (len(truncations) > MAX_TRUNCATIONS or truncations[0].deadline < now):
            oldest_truncation = truncations.popleft()
            unit_truncations = self._by_unit.get(oldest_truncation.unit, ())
            if remaining_truncations := [item for item in unit_truncations if item is not oldest_truncation]:
                self._by_unit[oldest_truncation.unit] = remaining_truncations
            else:
                self._by_unit.pop(oldest_truncation.unit, None)


def _matches_truncation(
    earlier_truncation: Truncation,
    request: Request,
    get_fingerprint: Callable[[], RequestFingerprint],
    now: float,
) -> bool:
    """Return whether a request retries or continues `earlier_truncation`. Hashes the body lazily."""
    generation = earlier_truncation.generation
    has_higher_cap = _has_higher_cap(request, generation)
    may_change_settings = generation.cause in _CAP_INDEPENDENT_CAUSES and request.cap == generation.cap
    may_continue = now <= earlier_truncation.continuation_deadline or bool(request.resumption_token)
    if not (has_higher_cap or may_change_settings or may_continue):
        return False
    digest, body_hash = get_fingerprint()
    if digest is None:
        return False
    if may_continue and is_continuation(
        earlier_truncation.request_digest, digest, earlier_truncation.response_digest
    ):
        return True
    addresses_cause = has_higher_cap or (may_change_settings and body_hash != earlier_truncation.body_hash)
    return addresses_cause and is_retry(earlier_truncation.request_digest, digest)


def _has_higher_cap(request: Request, earlier_generation: Generation) -> bool:
    if request.cap is None:
        return request.cap_known and earlier_generation.cap is not None
    earlier_limit = (
        earlier_generation.cap
        or earlier_generation.output_tokens
        or earlier_generation.estimated_output_tokens
    )
    return earlier_limit is not None and request.cap > earlier_limit

"""Tracks background generations, so that each is recorded once, by the first call that observes its end."""

from collections import OrderedDict

import msgspec

from otel_stopreason._instrumentation.bounded_dict import insert_bounded
from otel_stopreason._instrumentation.call_metadata import CallOrigin
from otel_stopreason._protocol.state import ResponseState

MAX_JOBS = 10_000


class BackgroundJobs:
    """The unfinished and the recorded jobs, by response id. Each step is one atomic dict operation."""

    def __init__(self) -> None:
        self._unfinished_jobs: OrderedDict[str, CallOrigin] = OrderedDict()
        self._recorded_job_ids: OrderedDict[str, None] = OrderedDict()

    def add_job(self, job_id: str | None, origin: CallOrigin, *, is_poll: bool) -> bool:
        """Register an unfinished job, unless it is registered already. Return False if it has no id."""
        # A slow poll may report "in progress" after a faster one has observed the job's completion.
        if job_id and not (is_poll and job_id in self._recorded_job_ids):
            insert_bounded(self._unfinished_jobs, job_id, origin, MAX_JOBS)
        return bool(job_id)

    def resolve_origin(
        self, state: ResponseState, origin: CallOrigin, *, is_poll: bool, is_added: bool, is_streamed: bool
    ) -> CallOrigin | None:
        """Return the origin to record a job's response with, or None if it must not be recorded now."""
        job_id = state.response_id
        if not state.stopped:
            # A resumed stream also replays the start of a job that has already finished.
            if not (is_poll and is_streamed):
                self.add_job(job_id, origin, is_poll=is_poll)
            return None
        if not (is_poll or is_added):
            return origin
        if job_id is None or job_id not in self._unfinished_jobs:
            return None
        insert_bounded(self._recorded_job_ids, job_id, None, MAX_JOBS)
        registered_origin = self._unfinished_jobs.pop(job_id, None)
        return registered_origin and msgspec.structs.replace(
            registered_origin, watchers=tuple({*registered_origin.watchers, *origin.watchers})
        )

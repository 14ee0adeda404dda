"""Measures one peer, otel-stopreason and the lower bound in one process, in interleaved rounds.

`benchmarks.peers` runs this module in the peer's environment. CPU load on a shared host varies over time,
so times from two processes are not comparable.
"""

import gc
import json
import runpy
import site
import statistics
import sys
from types import SimpleNamespace

from benchmarks.clocks import CpuClock, InstructionClock
from benchmarks.workloads import CYCLE_LENGTH, WORKLOADS, Workload, build_call

WARM_UP_CALL_COUNT = 1500
"""Calls made with no metrics collection before timing, so that any queue is in its steady state."""


class Comparison:
    """Holds the patches of each variant, and measures batches of calls with one variant enabled."""

    def __init__(self, harness, peer, clock):
        from benchmarks.lower_bound import LowerBound
        from otel_stopreason import StopReasonInstrumentor

        self._harness, self._peer, self._clock, self._patches = harness, peer, clock, {}
        self._exporter, processor, self._reader = harness.make_pipeline()
        self._add_variant("peer", lambda: harness.instrument(peer, processor, self._reader))
        self._add_variant("stopreason", StopReasonInstrumentor().instrument)
        self._lower_bound = LowerBound()
        self._add_variant("lower_bound", self._lower_bound.install_patches)

    def _add_variant(self, name, install_patches):
        patches = self._patches[name] = self._harness.Patches()
        install_patches()
        patches.record()
        patches.switch(False)

    def run_calls(self, variant, send_request, call_count):
        """Enable only `variant`, and make `call_count` calls."""
        for patches in self._patches.values():
            patches.switch(False)
        if variant != "baseline":
            self._patches[variant].switch(True)
        for _ in range(call_count):
            send_request()

    def measure_batch(self, variant, send_request, call_count, with_export):
        """Return the cost per call: on this thread, or in the process and including a metrics collection."""
        self.run_calls(variant, send_request, 0)
        if with_export:
            self._reader.collect()
        span_count, start_value = self._exporter.count, self._clock.read(with_export)
        for _ in range(call_count):
            send_request()
        if with_export:
            if variant == "lower_bound":
                self._lower_bound.record_histograms(call_count)
            self._reader.collect()
        cost = self._clock.read(with_export) - start_value
        assert (self._exporter.count > span_count) == (variant != "baseline"), variant
        return cost / call_count

    def has_peer_metrics(self):
        scopes = [
            scope.scope.name
            for resource in self._reader.get_metrics_data().resource_metrics
            for scope in resource.scope_metrics
        ]
        return any(name not in ("otel_stopreason", "lower_bound") for name in scopes)

    def measure_added_costs(self, calls_by_variant, workload, with_export):
        """Return the added cost of each variant: the mean over a cycle's batches of each batch's median."""
        variants, is_deterministic = list(calls_by_variant), self._clock.is_deterministic
        batch_size = CYCLE_LENGTH if is_deterministic else workload.batch_size
        batches = [[] for _ in range(CYCLE_LENGTH // batch_size)]
        for cycle_index in range(1 if is_deterministic else workload.cycle_count):
            for batch_index, batch_rounds in enumerate(batches):
                offset = (cycle_index + batch_index) % len(variants)
                batch_rounds.append(
                    {
                        variant: self.measure_batch(
                            variant, calls_by_variant[variant], batch_size, with_export
                        )
                        for variant in variants[offset:] + variants[:offset]
                    }
                )
        return {
            variant: statistics.mean(
                statistics.median(costs[variant] - costs["baseline"] for costs in batch_rounds)
                for batch_rounds in batches
            )
            for variant in self._patches
        }

    def prepare_workload(self, sdk, workload):
        """Warm up every variant. Return the call of each, and whether the peer is comparable."""
        calls_by_variant = {
            variant: build_call(sdk, workload, variant == "peer" and self._peer == "anthropic-builtin")
            for variant in ("baseline", *self._patches)
        }
        self.run_calls("stopreason", build_call(sdk, workload), 2)
        self._lower_bound.attributes = dict(self._exporter.latest.attributes)
        for variant, send_request in calls_by_variant.items():
            self.run_calls(variant, send_request, CYCLE_LENGTH)
            if variant == "peer":  # The last call of a cycle is truncated.
                has_reason = self._harness.reason_status(self._exporter.latest) == "ok"
        return calls_by_variant, has_reason and self.has_peer_metrics()

    def compare_variants(self, sdk, workload):
        """Return the added costs on the calling thread and in total, and whether the peer is comparable."""
        calls_by_variant, is_comparable = self.prepare_workload(sdk, workload)
        gc.collect()
        gc.freeze()
        if not self._clock.is_deterministic:
            self.run_calls("stopreason", build_call(sdk, Workload()), WARM_UP_CALL_COUNT)
        with self._clock.count():
            return {
                "is_comparable": is_comparable,
                "thread": self.measure_added_costs(calls_by_variant, workload, with_export=False),
                "total": self.measure_added_costs(calls_by_variant, workload, with_export=True),
            }


def compare_workloads(harness, peer, clock):
    sdks = harness.PEERS[peer][1]
    for sdk in sdks:  # Complete the SDKs' lazy imports before any patch is recorded.
        build_call(sdk, Workload())()
        build_call(sdk, Workload(is_streamed=True))()
    comparison = Comparison(harness, peer, clock)
    for sdk in sdks:
        for name, workload in WORKLOADS.items():
            yield {"sdk": sdk, "workload": name, "peer": peer, **comparison.compare_variants(sdk, workload)}


def main(harness_path, peer, candidate_packages, counts_directory=None):
    site.addsitedir(candidate_packages)
    clock = InstructionClock(counts_directory) if counts_directory else CpuClock()
    print(json.dumps(list(compare_workloads(SimpleNamespace(**runpy.run_path(harness_path)), peer, clock))))


if __name__ == "__main__":
    main(*sys.argv[1:])

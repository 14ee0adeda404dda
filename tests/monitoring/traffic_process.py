"""An instrumented process that sends generations until a deadline, and prints their counts by outcome.

Arguments: the URLs of a provider that completes and one that truncates, a seed, and the times at which to
stop sending and to exit. Environment variables select the export method.
"""

import json
import os
import random
import sys
import time
from collections import Counter

import httpx
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

from otel_stopreason import StopReasonInstrumentor, endpoint


def main(complete_url, truncated_url, seed, stop_time, exit_time):
    uses_otlp = "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT" in os.environ
    provider = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())] if uses_otlp else [])
    StopReasonInstrumentor().instrument(meter_provider=provider)
    rng, outcome_counts = random.Random(seed), Counter()
    request = {"model": "m", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}
    with httpx.Client(verify=False, timeout=60) as client:
        while time.time() < float(stop_time):
            outcome, url = ("truncated", truncated_url) if rng.random() < 0.15 else ("complete", complete_url)
            with endpoint(f"endpoint{rng.randrange(4)}"):
                client.post(f"{url}/v1/chat/completions", json=request)
            outcome_counts[outcome] += 1
            time.sleep(rng.expovariate(3))
    time.sleep(max(0, float(exit_time) - time.time()))
    provider.shutdown()
    print(json.dumps(outcome_counts))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Measures false positives, detection time and resolution time of the truncation alerts in Prometheus.

Run scripts/install-monitoring first, then: python -m benchmarks.alert_simulation
"""

import argparse
import math
from statistics import median

from tests.monitoring.simulation import (
    HEALTHY_RATIO,
    INCIDENT_RATIO,
    MARGINAL_RATIO,
    MINUTES_PER_DAY,
    simulate_services,
)

EXPERIMENTS = {
    # Request rates, the number of services at each rate, and the phases as pairs of minutes and ratio.
    "week": ((50, 1), 5, (7 * MINUTES_PER_DAY, HEALTHY_RATIO), (MINUTES_PER_DAY, INCIDENT_RATIO)),
    "jump": ((20, 50), 100, (120, HEALTHY_RATIO), (60, INCIDENT_RATIO)),
    "outage": ((1, 20), 20, (120, HEALTHY_RATIO), (60, 1)),
    "marginal": ((20, 50), 5, (2 * MINUTES_PER_DAY, MARGINAL_RATIO), (1, MARGINAL_RATIO)),
}


def format_minutes(values):
    """Return the median and maximum of the finite `values`, and their number."""
    finite_values = [value for value in values if math.isfinite(value)]
    return (
        f"median {median(finite_values):.0f}, max {max(finite_values):.0f} ({len(finite_values)} services)"
        if finite_values
        else "never"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiment", choices=EXPERIMENTS, action="append", help="default: all")
    for name in parser.parse_args().experiment or EXPERIMENTS:
        request_rates, service_count, baseline_phase, incident_phase = EXPERIMENTS[name]
        for request_rate in request_rates:
            results = simulate_services(request_rate, range(service_count), baseline_phase, incident_phase)
            paged_results = [result for result in results if result.page_count]
            print(
                f"{name}: {service_count} services at {request_rate} requests a minute",
                f"pages before the incident: {sum(result.early_page_count for result in results)}",
                f"tickets before the incident: {sum(result.early_ticket_count for result in results)}",
                f"minutes to any alert: {format_minutes(result.alert_delay for result in results)}",
                f"minutes to the page: {format_minutes(result.page_delay for result in results)}",
                f"paged within 15 minutes: {sum(result.page_delay <= 15 for result in results)}",
                f"pages during the incident: {sum(result.page_count for result in results)}",
                "minutes from the fix to the page's end: "
                f"{format_minutes(result.resolve_delay for result in paged_results)}",
                "minutes from the last truncation: "
                f"{format_minutes(result.delay_after_last_truncation for result in paged_results)}",
                sep="\n  ",
                flush=True,
            )


if __name__ == "__main__":
    main()

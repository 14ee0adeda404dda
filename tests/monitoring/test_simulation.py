"""Tests alert detection and resolution times on seeded random traffic."""

import pytest

from tests.monitoring.simulation import (
    HEALTHY_RATIO,
    INCIDENT_RATIO,
    MARGINAL_RATIO,
    MINUTES_PER_DAY,
    simulate_services,
)

pytestmark = pytest.mark.slow


def test_page_on_jump_at_50_requests_a_minute_fires_within_15_minutes():
    results = simulate_services(50, range(5), (120, HEALTHY_RATIO), (30, INCIDENT_RATIO))
    assert [result.early_page_count for result in results] == [0] * 5
    assert all(0 < result.page_delay <= 15 for result in results), results


@pytest.mark.parametrize(("rate", "ratio", "max_delay"), [(20, INCIDENT_RATIO, 30), (20, 1, 30), (1, 1, 60)])
def test_page_after_fix_resolves(rate, ratio, max_delay):
    results = simulate_services(rate, range(5), (60, HEALTHY_RATIO), (60, ratio))
    assert all(result.page_count and result.resolve_delay <= max_delay for result in results), results


@pytest.mark.extended
@pytest.mark.parametrize(("rate", "max_delay"), [(1, MINUTES_PER_DAY), (50, 15)])
def test_alerts_in_a_healthy_week_fire_only_after_the_jump(rate, max_delay):
    results = simulate_services(
        rate, range(5), (7 * MINUTES_PER_DAY, HEALTHY_RATIO), (MINUTES_PER_DAY, INCIDENT_RATIO)
    )
    assert [result.early_page_count for result in results] == [0] * 5
    assert all(0 < result.alert_delay <= max_delay for result in results), results
    assert all(result.delay_after_last_truncation <= 60 for result in results), results


@pytest.mark.extended
def test_marginal_ratio_for_two_days_opens_a_ticket_and_no_page():
    results = simulate_services(50, range(5), (2 * MINUTES_PER_DAY, MARGINAL_RATIO), (1, MARGINAL_RATIO))
    assert all(result.early_ticket_count and not result.early_page_count for result in results), results

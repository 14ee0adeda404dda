"""Selects the evidence for one finding type from a group's counts."""

from collections import Counter, defaultdict

from otel_stopreason._analysis.aggregation import GroupAggregator, sum_counts_by
from otel_stopreason._analysis.cap_history import find_raised_cap
from otel_stopreason._analysis.cause_attribution import Attribution
from otel_stopreason._analysis.finding_type import FindingType
from otel_stopreason._analysis.limit_detection import JITTER, LengthDistribution
from otel_stopreason._analysis.occurrences import Occurrences
from otel_stopreason._analysis.truncation_key import MAX_PROBE_CAP, NO_LOCATION, UNKNOWN_CAP, Location
from otel_stopreason._generation import DECLINED_OUTCOMES, Outcome

_MIN_DOMINANT_CAP_RATIO = 0.9
_OUTCOMES_BY_TYPE = {
    FindingType.BROKEN_STREAM: {Outcome.INTERRUPTED, Outcome.FAILED},
    FindingType.EMPTY_OUTPUT: {Outcome.EMPTY},
    FindingType.OTHER_STOP: {*DECLINED_OUTCOMES, Outcome.MALFORMED, Outcome.UNEXPECTED},
}


class Evidence:
    """The generations of a group that one finding type affects."""

    def __init__(
        self, finding_type: FindingType, aggregator: GroupAggregator, attribution: Attribution
    ) -> None:
        self.finding_type, self.aggregator, self.attribution = finding_type, aggregator, attribution
        self.truncations = attribution.truncations.get(finding_type, Counter())
        self.unreported = [spike.limit for spike in attribution.unreported.get(finding_type, [])]
        self.estimated_limit = attribution.estimated_limits.get(finding_type)

        is_context = finding_type is FindingType.CONTEXT_WINDOW
        self.lengths = sum_counts_by(
            lambda key: key.total_tokens if is_context else key.output_tokens, self.truncations
        )
        """The exact lengths at which responses stopped. Context window lengths include the input."""
        self.lengths.update({limit.tokens: limit.count for limit in self.unreported})
        self.estimates = sum_counts_by(lambda key: key.estimated_tokens, self.truncations)
        if self.estimated_limit:
            self.estimates[self.estimated_limit.tokens] += self.estimated_limit.count
        self.sent_caps = sum_counts_by(
            lambda key: key.sent_cap if key.sent_cap > 0 else None, self.truncations
        )
        self.configured_caps = sum_counts_by(lambda key: key.configured_cap, self.truncations)
        self.has_unknown_cap = any(key.sent_cap == UNKNOWN_CAP for key in self.truncations)

        self.outcome_counts: Counter[Outcome] = Counter()
        """The outcome counts, for the types that are defined by outcomes other than truncation."""
        self.by_location: dict[Location, Occurrences] = defaultdict(Occurrences)
        self._collect_occurrences()
        self.count = sum(occurrences.count for occurrences in self.by_location.values())

    def _collect_occurrences(self) -> None:
        aggregator = self.aggregator
        if self.finding_type is FindingType.CAP_IGNORED:
            self.by_location[NO_LOCATION].merge_summary(aggregator.overruns)
        for key in self.truncations:
            self.by_location[key.location].merge_summary(aggregator.truncations[key])
        for (outcome, location), occurrences in aggregator.other_outcomes.items():
            if outcome in _OUTCOMES_BY_TYPE.get(self.finding_type, ()):
                self.outcome_counts[outcome] += occurrences.count
                self.by_location[location].merge_summary(occurrences)
        is_context = self.finding_type is FindingType.CONTEXT_WINDOW
        candidates = aggregator.total_candidates if is_context else aggregator.length_candidates
        for spike in self.attribution.unreported.get(self.finding_type, []):
            token_count, count = spike.limit.tokens, spike.limit.count
            radius = JITTER if is_context or len(spike.length_counts) > 1 else 0
            output_tokens = sum(length * length_count for length, length_count in spike.length_counts.items())
            retained_occurrences = candidates.summarize_range(token_count - radius, token_count + radius)
            self._add_normal_stops(Occurrences(count, output_tokens, count), retained_occurrences)
        if limit := self.estimated_limit:
            retained_occurrences = aggregator.estimate_candidates.summarize_range(
                limit.tokens - JITTER, limit.tokens + JITTER
            )
            self._add_normal_stops(Occurrences(limit.count, limit.tokens * limit.count), retained_occurrences)

    def _add_normal_stops(self, occurrences: Occurrences, retained: Occurrences) -> None:
        """Add `occurrences` with the examples of `retained`, and with its times if it has all those rows."""
        occurrences.examples = retained.examples
        if retained.count >= occurrences.count:
            occurrences.first_time, occurrences.last_time = retained.first_time, retained.last_time
        self.by_location[NO_LOCATION].merge_summary(occurrences)

    def get_median_estimate(self) -> int | None:
        """Return the median estimated length, if estimates outnumber exact lengths."""
        if self.estimates.total() <= self.lengths.total():
            return None
        return LengthDistribution(self.estimates).get_quantile(0.5)

    def get_majority_length(self) -> int | None:
        """Return the exact length at which most of the responses stopped, if there is one."""
        return next(
            (token_count for token_count, count in self.lengths.most_common(1) if count > self.count / 2),
            None,
        )

    def has_only_summed_counts(self) -> bool:
        """Return whether every response has a token count that is a sum over choices, and so no length."""
        exact_count = sum(occurrences.exact_count for occurrences in self.by_location.values())
        return exact_count == self.count and not self.lengths

    def count_probes(self) -> int:
        """Return the number of responses that reached a cap so small that truncation is intended."""
        if self.finding_type is not FindingType.LONG_OUTPUT:
            return 0
        return sum(count for cap, count in self.sent_caps.items() if cap <= MAX_PROBE_CAP)

    def is_probe(self) -> bool:
        """Return whether `count_probes` includes every response."""
        return 0 < self.count_probes() == self.count

    def find_raised_cap(self) -> int | None:
        """Return the higher cap that has replaced the one at which nearly all responses were truncated."""
        if self.finding_type is FindingType.LONG_OUTPUT:
            for cap, count in self.sent_caps.most_common(1):
                if count >= _MIN_DOMINANT_CAP_RATIO * self.count:
                    return find_raised_cap(self.aggregator.timelines, cap)
        return None

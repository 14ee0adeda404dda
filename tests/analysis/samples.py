"""Output lengths for the tests of findings and of limit detection."""

from tests.support.journal_samples import sample_lengths

# A response that stops exactly at its cap counts as truncated, so the caps of these tests are excluded.
LENGTHS = [length for length in sample_lengths(1000) if length not in (256, 300, 400)]


def count_longer_lengths(limit):
    return sum(length > limit for length in LENGTHS)

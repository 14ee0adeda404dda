"""Maps stop reasons to outcomes. The dialects' tables are merged, because gateways mix their spellings."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from types import MappingProxyType

from otel_stopreason._errors import InputError
from otel_stopreason._generation import Outcome
from otel_stopreason._protocol.dialects import load_dialects
from otel_stopreason._protocol.state import SEVERITY_BY_OUTCOME

ReasonOverrides = Mapping[str, Outcome]
"""User-defined stop reasons, in lower case. Overrides take precedence over the built-in table."""

NO_OVERRIDES: ReasonOverrides = MappingProxyType({})
REASONS_VARIABLE = "OTEL_PYTHON_STOPREASON_REASONS"
MISSING_REASON = "none"
"""The override key for a response that ends normally without a stop reason."""
OTHER_REASON = "_OTHER"
"""Recorded in place of a stop reason that is free text."""

_MAX_IDENTIFIER_LENGTH = 48
_IDENTIFIER_PATTERN = re.compile(
    r"(?:[a-z]+(?:[_./-][a-z]+)*|[A-Z]+(?:_[A-Z]+)*|[A-Za-z][a-z]+(?:_?[A-Z][a-z]+)*)(?:_\d{1,3})?|\d{1,3}"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|[- ]")


@cache
def load_reason_table() -> Mapping[str, Outcome]:
    """Return the outcome of every built-in reason, by its lower-case spelling."""
    return {
        reason: outcome
        for dialect in load_dialects().values()
        for outcome, reasons in dialect.reasons.items()
        for reason in reasons.split()
    }


def parse_reason_overrides(value: object, name: str = "reasons") -> ReasonOverrides:
    """Parse a mapping, or a string of comma-separated `REASON=OUTCOME` pairs. Raises `InputError`."""
    if isinstance(value, str):
        pairs = [item.rpartition("=")[::2] for item in value.split(",") if item.strip()]
    elif isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        raise InputError(f"{name} must be a mapping or REASON=OUTCOME pairs, not {value!r}")
    outcomes = {outcome.value: outcome for outcome in Outcome}
    overrides = {}
    for reason, outcome_name in pairs:
        if not isinstance(reason, str) or not reason.strip():
            raise InputError(f"{name} must be REASON=OUTCOME pairs, not {value!r}")
        if (outcome := outcomes.get(str(outcome_name).strip().lower())) is None:
            raise InputError(f"{name} must map to one of {', '.join(Outcome)}, not {outcome_name!r}")
        overrides[reason.strip().lower()] = outcome
    return overrides or NO_OVERRIDES


def load_reason_overrides() -> ReasonOverrides:
    """Parse the environment variable `REASONS_VARIABLE`. Raises `InputError`."""
    return parse_reason_overrides(os.environ.get(REASONS_VARIABLE, ""), REASONS_VARIABLE)


def is_identifier(text: str) -> bool:
    """Return whether `text` has the form of an enum value, which excludes sentences, URLs and keys."""
    return len(text) <= _MAX_IDENTIFIER_LENGTH and _IDENTIFIER_PATTERN.fullmatch(text) is not None


def _find_outcome(reason: str, overrides: ReasonOverrides) -> Outcome | None:
    key, reason_table = reason.lower(), load_reason_table()
    if outcome := (overrides is not NO_OVERRIDES and overrides.get(key)) or reason_table.get(key):
        return outcome
    return (
        reason_table.get(_WORD_BOUNDARY.sub("_", reason).lower())
        if len(reason) <= _MAX_IDENTIFIER_LENGTH
        else None
    )


def interpret_reason(reason: str, overrides: ReasonOverrides = NO_OVERRIDES) -> tuple[str, Outcome]:
    """Return the part of `reason` that is safe to record, and its outcome.

    In `<class>: <detail>`, the more severe known part decides the outcome. Free text is never returned.
    """
    if outcome := _find_outcome(reason, overrides):
        return reason, outcome
    parts = [part.strip() for part in reason.split(":", 1)]
    outcomes = {part: outcome for part in parts if (outcome := _find_outcome(part, overrides))}
    if not outcomes:
        return reason if is_identifier(reason) else OTHER_REASON, Outcome.UNEXPECTED
    safe_parts = [part for part in parts if part in outcomes or (part is parts[0] and is_identifier(part))]
    return ": ".join(safe_parts), max(outcomes.values(), key=SEVERITY_BY_OUTCOME.__getitem__)


def sanitize_reason(reason: str, overrides: ReasonOverrides = NO_OVERRIDES) -> str:
    """Return the part of `reason` that is safe to record, or `OTHER_REASON`."""
    return interpret_reason(reason, overrides)[0]


def get_outcome(reason: str, overrides: ReasonOverrides = NO_OVERRIDES) -> Outcome:
    """Return the outcome of `reason`, in any letter case. An unknown reason is `Outcome.UNEXPECTED`."""
    return interpret_reason(reason, overrides)[1]


def select_worst_reason(reasons: Iterable[str], overrides: ReasonOverrides = NO_OVERRIDES) -> str:
    """Return the reason with the most severe outcome, or "" if there is none."""
    return max(reasons, key=lambda reason: SEVERITY_BY_OUTCOME[get_outcome(reason, overrides)], default="")

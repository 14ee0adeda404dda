"""Parses timestamps as logs, spreadsheets and users write them. A time without a zone is in UTC."""

import re
from bisect import bisect
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from typing import NamedTuple

import msgspec

from otel_stopreason._errors import InputError

DEFAULT_DURATION = timedelta(days=1)

_YEAR_FIRST_TIMESTAMP_PATTERN = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ]+(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?)?"
    r" ?(?:Z|UTC|GMT)?(?:([+-]\d\d):?(\d\d)?)?(?: UTC)?",
    re.IGNORECASE,
)
_COMPACT_TIMESTAMP_PATTERN = re.compile(
    r"(20\d\d)(\d\d)(\d\d)(?:[T_ -]?(\d\d)(\d\d)(?:(\d\d)(?:\.(\d+))?)?)?Z?(?:([+-]\d\d)(\d\d))?"
)
_NUMBER_TYPES = (int, float)
_NUMBER_PATTERN = re.compile(r"\d{5,19}(\.\d+)?")
_DURATION_PATTERN = re.compile(r"(\d{1,6})([smhdw])")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
# Numbers outside the years 2000 to 2099 are rejected. The ranges of the units then do not overlap.
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 946_684_800.0, 4_102_444_800.0
_UNITS_PER_SECOND = (1, 10**3, 10**6, 10**9)
_UNIT_BOUNDS = (10**11, 10**14, 10**17)
_UNIX_EPOCH_AS_SPREADSHEET_DAY = 25569
_STRPTIME_FORMATS = [
    date_format + time_format
    for date_format in ("%d.%m.%Y", "%d %b %Y", "%d-%b-%Y", "%b %d %Y", "%d %B %Y", "%B %d %Y")
    for time_format in (" %H:%M:%S", " %H:%M:%S.%f", " %H:%M", " %I:%M:%S %p", " %I:%M %p", "")
]
_DIGITS_AS_ONES = str.maketrans("023456789", "1" * 9, ",@")


def parse_timestamp(value: object) -> datetime | None:
    """Return `value` as an aware datetime, or None if it is invalid or ambiguous, such as `01/02/2027`."""
    try:
        if not isinstance(value, str):
            return _parse_number(value) if isinstance(value, _NUMBER_TYPES) else None
        if len(value) == 19 and value.isdecimal():
            return _parse_number(int(value))
        try:  # RFC 3339 is the common case, and msgspec parses it ten times faster than `_parse_text`.
            timestamp = msgspec.convert(value, datetime)
        except msgspec.ValidationError:
            return _parse_text(value.strip())
        return timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=timezone.utc)
    except (ValueError, msgspec.ValidationError, OverflowError):
        return None


def _parse_number(number: float) -> datetime | None:
    """Parse Unix time in seconds to nanoseconds, a spreadsheet's day number, or `YYYYMMDDhhmmss`."""
    seconds = number / _UNITS_PER_SECOND[bisect(_UNIT_BOUNDS, number)]
    if _MIN_UNIX_TIME <= seconds < _MAX_UNIX_TIME:
        return datetime.fromtimestamp(seconds, timezone.utc)
    seconds = round((number - _UNIX_EPOCH_AS_SPREADSHEET_DAY) * 86400)
    if _MIN_UNIX_TIME <= seconds < _MAX_UNIX_TIME:
        return datetime.fromtimestamp(seconds, timezone.utc)
    return (
        _build_datetime(match) if (match := _COMPACT_TIMESTAMP_PATTERN.fullmatch(str(int(number)))) else None
    )


def _parse_text(text: str) -> datetime | None:
    if _NUMBER_PATTERN.fullmatch(text):
        return _parse_number(float(text))
    if match := _YEAR_FIRST_TIMESTAMP_PATTERN.fullmatch(text) or _COMPACT_TIMESTAMP_PATTERN.fullmatch(text):
        return _build_datetime(match)
    if strptime_format := _find_strptime_format(text[:50].translate(_DIGITS_AS_ONES)):
        timestamp = datetime.strptime(text.replace(",", "").replace("@", ""), strptime_format)
        return timestamp.replace(tzinfo=timezone.utc)
    return None


def _build_datetime(match: re.Match[str]) -> datetime:
    year, month, day, hour, minute, second, fraction, offset_hours, offset_minutes = match.groups("0")
    utc_offset = "Z" if offset_hours == "0" else f"{offset_hours}:{offset_minutes:0>2}"
    time_text = f"{hour:0>2}:{minute:0>2}:{second:0>2}.{fraction[:6]}"
    return msgspec.convert(f"{year}-{month:0>2}-{day:0>2}T{time_text}{utc_offset}", datetime)


@lru_cache(maxsize=256)
def _find_strptime_format(example: str) -> str | None:
    for strptime_format in _STRPTIME_FORMATS:
        with suppress(ValueError):
            datetime.strptime(example, strptime_format)
            return strptime_format
    return None


def parse_time_argument(text: str) -> datetime:
    """Parse a timestamp, or a duration before now such as `6h`. Raises InputError."""
    if duration_match := _DURATION_PATTERN.fullmatch(text.strip()):
        with suppress(OverflowError):
            seconds = int(duration_match[1]) * _UNIT_SECONDS[duration_match[2]]
            return datetime.now(timezone.utc) - timedelta(seconds=seconds)
    if timestamp := parse_timestamp(text):
        return timestamp
    raise InputError(
        f"{text!r} is not a timestamp: expected 2027-01-05, 2027-01-05T14:30Z, or a duration before now "
        "such as 90m, 6h or 7d"
    )


def format_timestamp(time: datetime) -> str:
    """Format `time` in UTC, to the second."""
    with suppress(OverflowError):  # Placeholder dates in the years 1 and 9999 cannot be converted.
        time = time.astimezone(timezone.utc)
    return f"{time:%Y-%m-%d %H:%M:%S} UTC"


class Period(NamedTuple):
    """A time interval that includes `start` and excludes `end`. None is unbounded."""

    start: datetime | None = None
    end: datetime | None = None

    @classmethod
    def build_union(cls, first: "Period", second: "Period") -> "Period":
        """Return a period that covers both. A missing start is `DEFAULT_DURATION` before the end."""
        start_times = [
            period.start or (period.end and period.end - DEFAULT_DURATION) for period in (first, second)
        ]
        end_time = max(first.end, second.end) if first.end and second.end else None
        return cls(min(filter(None, start_times)), end_time)

    def contains_time(self, time: datetime) -> bool:
        """Return whether `time` is in the period."""
        return (self.start is None or self.start <= time) and (self.end is None or time < self.end)

    def __str__(self) -> str:
        if self.start and self.end:
            start_text, end_text = format_timestamp(self.start), format_timestamp(self.end)
            return (
                f"{start_text.removesuffix(' UTC')} to {end_text.removeprefix(start_text.split()[0]).strip()}"
            )
        if self.start:
            return f"from {format_timestamp(self.start)}"
        return f"before {format_timestamp(self.end)}" if self.end else "any time"

"""Exception classes, and sanitizing of external text for messages."""

MAX_NAME_LENGTH = 256


class StopReasonError(Exception):
    """Base class of every exception that otel-stopreason defines."""


class InputError(StopReasonError, ValueError):
    """An invalid option, argument or file. The message states the cause and the correction."""


class ParseError(StopReasonError, ValueError):
    """The data has an unexpected format or exceeds a limit. The message never quotes the data."""

    def without_traceback(self) -> "ParseError":
        """Return a copy that is safe to store: a traceback's frames reference the application's response."""
        return ParseError(*self.args)


def sanitize_text(text: str) -> str:
    """Truncate `text` to `MAX_NAME_LENGTH` and replace its unprintable characters with U+FFFD."""
    text = text[:MAX_NAME_LENGTH]  # Also converts a subclass of `str`, which a sink may reject.
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "\ufffd" for character in text)

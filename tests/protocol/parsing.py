"""Runs the parsers directly, without an HTTP client."""

from otel_stopreason._protocol.response_parser import EndReason, ResponseParser
from otel_stopreason._protocol.routing import Router

_ROUTER = Router({}, {}, [])


def route_path(path, method="POST", host="llm.test"):
    return _ROUTER.route(method, "https", host, None, path)


def feed_chunks(parser, chunks):
    for chunk in chunks:
        if not parser.try_feed(chunk):
            parser.feed(chunk)


def parse_chunks(dialect, request, chunks, end_reason=EndReason.EOF):
    """Return the response parser after calling its `finish` method."""
    parser = ResponseParser(dialect, request)
    feed_chunks(parser, chunks)
    parser.finish(end_reason)
    return parser


def split_by_size(data, size=7):
    """Return the consecutive slices of `data`, which is bytes or text."""
    return [data[start_offset : start_offset + size] for start_offset in range(0, len(data), size)]

"""Sends one generation request through an httpx mock transport, for tests of endpoint names."""

import httpx

from otel_stopreason import watch
from tests.support.payloads import build_chat_body

_CLIENT = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=build_chat_body())))


def send_generation():
    """Send one chat completion request to a mock transport."""
    _CLIENT.post("http://llm.test/v1/chat/completions", json={"model": "m"})


def get_recorded_endpoint():
    """Send a generation, and return its recorded endpoint as a string."""
    with watch() as generations:
        send_generation()
    return str(generations[0].endpoint) if generations else "not recorded"

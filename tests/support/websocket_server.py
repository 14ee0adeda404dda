"""A loopback WebSocket server for the Responses API, which executes a list of steps."""

import json
import socket
import threading
from contextlib import contextmanager, suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.payloads import build_responses_events

READ, CLOSE, DROP = object(), object(), object()
"""In a script: wait for the client's next message; close with a handshake; shut the socket down."""


def build_create_event(cap=None, **extra_fields):
    """Return a `response.create` message."""
    event = {"type": "response.create", "model": "asked", "input": "Hello", **extra_fields}
    return event | ({"max_output_tokens": cap} if cap else {})


def build_response_events(
    response_id="r1", output_tokens=7, reason=None, stream_id=None, repeat=1, status=None, **echoed_fields
):
    """Return the events of one response. `echoed_fields` are request fields copied to the response."""
    status = status or ("incomplete" if reason else "completed")
    lines = build_responses_events(status, output_tokens, reason, repeat=repeat)
    events = [json.loads(line.partition(b"data:")[2]) for line in lines]
    for event in events:
        event.get("response", {}).update(id=response_id, **echoed_fields)
        event.update({"stream_id": stream_id} if stream_id else {})
    return events


@contextmanager
def run_scripted_server(script):
    """Yield the base URL and the list of messages that clients have sent."""
    received_messages = []

    def run_script(connection):
        with suppress(ConnectionClosed):
            for step in script:
                if step is READ:
                    received_messages.append(connection.recv())
                elif step is CLOSE:
                    connection.close()
                elif step is DROP:
                    connection.socket.shutdown(socket.SHUT_RDWR)
                else:
                    connection.send(json.dumps(step) if isinstance(step, dict) else step)
            received_messages.extend(connection)

    with serve(run_script, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.socket.getsockname()[1]}/v1", received_messages

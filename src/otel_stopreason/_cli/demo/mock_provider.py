"""A simulated provider on loopback that generates random words, one per token, up to the request's cap."""

import json
import math
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from itertools import cycle, islice
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

RANDOM_SEED = 23
LOG_LENGTH_DEVIATION = 0.35
_SYNTHETIC_WORDS = [
    onset + ending for onset in "bcdfghlmnprstvw" for ending in ("an", "ell", "ink", "ore", "ust", "ay")
]


class _Behavior(NamedTuple):
    """How the model responds to one task. Output lengths are log-normal, and equal for all models."""

    median_tokens: int
    loop_probability: float = 0
    empty_probability: float = 0


# Keyed by the first word of the prompt.
_BEHAVIORS_BY_VERB = {
    "Summarize": _Behavior(380),
    "List": _Behavior(40, loop_probability=0.03),
    "Translate": _Behavior(120, empty_probability=0.05),
    "Write": _Behavior(12),
}


def _build_response(request: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    prompt, cap = request["messages"][0]["content"], request["max_tokens"]
    behavior = _BEHAVIORS_BY_VERB[prompt.split()[0]]
    length = math.ceil(rng.lognormvariate(math.log(behavior.median_tokens), LOG_LENGTH_DEVIATION))
    words = rng.choices(_SYNTHETIC_WORDS, k=min(length, cap))
    if rng.random() < behavior.loop_probability:
        words += islice(cycle(words[-5:]), cap - len(words))
    elif rng.random() < behavior.empty_probability:
        words = []
    return {
        "type": "message",
        "role": "assistant",
        "model": request["model"],
        "content": [{"type": "text", "text": " ".join(words)}] if words else [],
        "stop_reason": "max_tokens" if len(words) == cap else "end_turn",
        "usage": {"input_tokens": rng.randrange(200, 2000), "output_tokens": len(words) or 2},
    }


@contextmanager
def run_mock_provider() -> Iterator[int]:
    """Serve Anthropic's Messages API until the block ends, and yield the port."""
    rng = random.Random(RANDOM_SEED)

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True
        wbufsize = -1

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            body = json.dumps(_build_response(request, rng)).encode()
            self.send_response_only(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    # `HTTPServer` would make a DNS query for its own name.
    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()

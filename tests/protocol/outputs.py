"""Output texts and streams for the tests of output analysis."""

from tests.support import payloads

SENTENCE = "The boats are in the harbor. "
WORDS = [f" {onset}{vowel}{coda}" for onset in "bcdfghklmnp" for vowel in "aeiou" for coda in "bdglmnprst"]


def build_chat_stream(deltas, reason, output_tokens=None):
    usage_chunks = (
        [payloads.build_chat_chunk(usage={"completion_tokens": output_tokens})] if output_tokens else []
    )
    return [
        *map(payloads.build_chat_chunk, deltas),
        payloads.build_chat_chunk({}, reason),
        *usage_chunks,
        payloads.DONE,
    ]

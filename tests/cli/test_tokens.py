"""Tests `otel-stopreason tokens` against loopback servers."""

import json
import math
import os
import re
import shlex
import urllib.request

import pytest

from otel_stopreason._cli import main
from otel_stopreason._cli.tokens import http_client
from otel_stopreason._cli.tokens.providers import PROVIDERS, parse_targets
from otel_stopreason._cli.tokens.token_counter import OUTPUT_CAPS
from otel_stopreason._errors import InputError
from tests.cli.counting_server import COUNTING_ROUTES, GENERATION_ROUTES, OVERHEAD, CountingServer
from tests.support import payloads
from tests.support.cli import run_cli
from tests.support.docs import get_code_block
from tests.support.external import run_llm_server

API_KEY = "sk-Zq81xWv7Lm3Tp0Ykd"
TEXTS = {
    "prose": "The parcel left our depot on Monday, and should be with you by Thursday. " * 2 + "Sorry.",
    "code": "def total(rows):\n    n = 0\n    for row in rows:\n        n += row.price\n    return n",
    "json": '{"order": 1182, "items": [{"sku": "A-17", "count": 2}], "paid": true}',
    "non_latin": "Посылка покинула склад, и будет доставлена в четверг. 荷物は木曜日に届きます。",
}


@pytest.fixture(autouse=True)
def _clear_provider_variables(monkeypatch):
    for provider in PROVIDERS.values():
        for name in filter(None, (provider.url_variable, *provider.key_variables)):
            monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MY_KEY", API_KEY)


@pytest.fixture
def base_server():
    with CountingServer() as server:
        yield server


@pytest.fixture
def target_server():
    with CountingServer() as server:
        yield server


@pytest.fixture
def input_path(tmp_path):
    path = tmp_path / "responses.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS.values()))
    return path


@pytest.fixture
def run_tokens(base_server, target_server, input_path, capsys):
    """Compare the `words` and `letters` tokenizers. Return the exit status, stdout and stderr."""

    def run_tokens(*options, name="anthropic", model="letters", key=",key=MY_KEY"):
        url = target_server.url + ("/v1" if name == "openai" else "")
        provider_flags = [
            "--provider",
            f"anthropic:words,url={base_server.url}",
            "--provider",
            f"{name}:{model},url={url}{key}",
        ]
        status = main(["tokens", str(input_path), *provider_flags, *options])
        stdout, stderr = capsys.readouterr()
        assert not any(API_KEY[offset : offset + 4] in stdout + stderr for offset in range(len(API_KEY) - 3))
        return status, stdout, stderr

    return run_tokens


def parse_content(output):
    return json.loads(output)["comparisons"][0]["content"]


@pytest.mark.parametrize("has_counting_route", [True, False], ids=["counting", "generating"])
@pytest.mark.parametrize("name", PROVIDERS)
def test_tokens_with_each_provider_reports_exact_counts(name, has_counting_route, run_tokens, target_server):
    if not has_counting_route:
        target_server.routes = GENERATION_ROUTES
    status, stdout, stderr = run_tokens("--json", "--yes", "--cap", "700", name=name)
    assert status == 0
    for content_type, text in TEXTS.items():
        row, word_count = parse_content(stdout)[content_type], len(text.split())
        assert (row["base_tokens"], row["tokens"]) == (word_count, len(text))
        assert row["equivalent_cap"] == math.ceil(700 * len(text) / word_count)
    assert json.loads(stdout)["comparisons"][0]["overhead"] == OVERHEAD
    assert f"Paid calls: {len(target_server.paid_calls)}." in stderr
    assert len(target_server.paid_calls) == (
        0 if has_counting_route and name not in ("mistral", "groq", "ollama") else 6
    )
    for call in target_server.paid_calls:
        assert re.search(r'"(max\w+|num_predict)": 1\b', json.dumps(call.request))
    header_name = {"anthropic": "x-api-key", "gemini": "x-goog-api-key"}.get(name)
    assert {call.headers[header_name or "authorization"] for call in target_server.calls} == {
        API_KEY if header_name else f"Bearer {API_KEY}"
    }


def test_tokens_without_input_tokens_route_uses_tokenize_route(run_tokens, target_server):
    del target_server.routes["/v1/responses/input_tokens"]
    assert run_tokens(name="openai")[0] == 0
    assert {call.path for call in target_server.calls if call.text} == {"/tokenize"}


def test_tokens_with_max_tokens_rejected_sends_max_completion_tokens(run_tokens, target_server):
    target_server.routes = GENERATION_ROUTES
    target_server.override_response = lambda call: "max_tokens" in call.request and (400, {}, {})
    assert run_tokens("--yes", name="openai")[0] == 0
    assert [call.request["max_completion_tokens"] for call in target_server.paid_calls] == [1] * 6


@pytest.mark.parametrize(
    ("message", "minimum_cap", "first_rejected_call"),
    [
        ("Could not finish the message because max_tokens or model output limit was reached.", 200, 0),
        ("Could not finish the message because max_tokens or model output limit was reached.", 200, 6),
        ("Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16", 16, 0),
    ],
)
def test_tokens_with_cap_rejected_raises_cap(
    message, minimum_cap, first_rejected_call, run_tokens, target_server
):
    def reject_low_cap(call):
        if "max_tokens" in call.request:
            return 400, {}, {"error": {"message": "Use 'max_completion_tokens' instead."}}
        is_too_low = call.request.get("max_completion_tokens", minimum_cap) < minimum_cap
        return (
            is_too_low
            and len(target_server.calls) > first_rejected_call
            and (400, {}, {"error": {"message": message}})
        )

    target_server.routes, target_server.override_response = GENERATION_ROUTES, reject_low_cap
    status, stdout, _ = run_tokens("--yes", "--json", name="openai")
    assert status == 0
    assert parse_content(stdout)["all"]["tokens"] == len("".join(TEXTS.values()))
    assert target_server.texts == list(TEXTS.values())
    final_cap = target_server.paid_calls[-1].request["max_completion_tokens"]
    assert final_cap == min(cap for cap in OUTPUT_CAPS if cap >= minimum_cap)


def test_tokens_with_every_cap_rejected_exits_with_2(run_tokens, target_server):
    target_server.override_response = lambda _: (
        400,
        {},
        {"error": {"message": "The model output limit was reached."}},
    )
    status, _, stderr = run_tokens("--yes", name="mistral")
    assert (status, [call.request["max_tokens"] for call in target_server.calls]) == (2, list(OUTPUT_CAPS))
    assert "output limit was reached" in stderr


@pytest.mark.parametrize(
    ("routes", "path"),
    [
        (COUNTING_ROUTES, "/model/acme.letters/count-tokens"),
        (GENERATION_ROUTES, "/model/us.acme.letters/converse"),
    ],
    ids=["counting", "generating"],
)
def test_bedrock_profile_prefix_is_removed_only_for_counting(routes, path, run_tokens, target_server):
    target_server.routes = routes
    assert run_tokens("--yes", name="bedrock", model="us.acme.letters")[0] == 0
    assert {call.raw_path for call in target_server.calls if call.text} == {path}


@pytest.mark.parametrize(
    "prefix", ["", "eu.", "apac.", "global.", "us-gov.", "arn:aws:bedrock:us-east-1:1:inference-profile/us."]
)
@pytest.mark.parametrize("model", ["anthropic.claude-sonnet-4-5", "zai.glm-4.7"])
def test_bedrock_counting_url_uses_foundation_model(prefix, model):
    target, _ = parse_targets([f"bedrock:{prefix}{model},url=http://llm.test", "ollama:m"], {})
    assert target.build_url(target.provider.methods[0]) == f"http://llm.test/model/{model}/count-tokens"


def test_overall_ratio_is_weighted_by_input_size(run_tokens, input_path, target_server):
    texts = [TEXTS["prose"]] * 99 + [TEXTS["json"]]
    input_path.write_text("\n".join(map(json.dumps, texts)))
    rows = parse_content(run_tokens("--json", "--samples", "2")[1])
    assert len(target_server.texts) == rows["all"]["texts"] == 3
    assert rows["all"]["ratio"] == pytest.approx(len("".join(texts)) / len(" ".join(texts).split()))
    assert rows["json"]["highest_ratio"] is None  # The text has fewer than MIN_TOKENS_FOR_RANGE tokens.


@pytest.mark.parametrize(("options", "status"), [([], 2), (["--dry-run"], 0), (["--dry-run", "--yes"], 0)])
def test_tokens_without_confirmation_sends_no_text(options, status, run_tokens, base_server, target_server):
    target_server.routes = GENERATION_ROUTES
    result = run_tokens(*options)
    assert result[:2] == (status, "")
    assert "Paid calls: 6." in result[2]
    assert "counting endpoint: HTTP 404" in result[2]
    assert target_server.paid_calls == target_server.texts == base_server.texts == []


@pytest.mark.parametrize(("user_input", "status", "paid_call_count"), [(b"y\n", 0, 6), (b"\n", 2, 0)])
def test_tokens_at_terminal_asks_for_confirmation(
    user_input, status, paid_call_count, input_path, target_server
):
    master_fd, slave_fd = os.openpty()
    provider_flags = [
        f"--provider=cohere:words,url={target_server.url}",
        f"--provider=groq:letters,url={target_server.url}",
    ]
    with open(master_fd, "wb", 0) as pty_master, open(slave_fd, "rb") as stdin:
        pty_master.write(user_input)
        result = run_cli("tokens", input_path, *provider_flags, stdin=stdin)
    assert "Continue?" in result.stderr
    assert (result.returncode, len(target_server.paid_calls)) == (status, paid_call_count)


@pytest.mark.parametrize(
    ("headers", "delay_seconds"), [({"retry-after": "0.3"}, 0.3), ({"retry-after": "?"}, 1), ({}, 1)]
)
def test_tokens_after_429_waits_and_retries(headers, delay_seconds, run_tokens, target_server):
    target_server.override_response = lambda _: len(target_server.calls) == 3 and (429, headers, {})
    status, _, stderr = run_tokens()
    assert (status, target_server.texts) == (0, list(TEXTS.values()))
    assert target_server.calls[3].time - target_server.calls[2].time >= delay_seconds
    assert "HTTP 429; waiting" in stderr


def test_per_minute_spaces_requests(run_tokens, target_server):
    run_tokens("--per-minute", "300")
    # One interval is excluded, because the first request may arrive late.
    assert (
        target_server.calls[-1].time - target_server.calls[0].time >= 0.2 * (len(target_server.calls) - 2) > 0
    )


@pytest.mark.parametrize(
    ("response", "call_count", "message"),
    [
        ((429, {"retry-after": "0.001"}, {}), http_client.MAX_ATTEMPTS, "HTTP 429"),
        ((429, {"retry-after": "3600"}, {}), 1, "Retry-After is 3600 s"),
        ((429, {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}, {}), 1, "above the limit of 120 s"),
        ((429, {}, {"error": {"code": "insufficient_quota", "message": "No credit"}}), 1, "No credit"),
        ((500, {}, []), 1, "HTTP 500"),
        ((307, {"location": "/elsewhere"}, {}), 1, "HTTP 307"),
        ((401, {}, {"error": {"message": f"Bad key {API_KEY[:8]}***{API_KEY[-4:]}"}}), 1, "key was rejected"),
        (
            (400, {}, {"error": f"Bad \x1b[2J [red] {API_KEY} or ***{API_KEY[-4:]}"}),
            1,
            "\ufffd[2J [red] [redacted] or [redacted]",
        ),
        ((200, {}, payloads.build_chat_body() | {"usage": None}), 1, "no token count"),
        ((200, {}, payloads.build_chat_body()), 6, "do not depend on the text alone"),
    ],
)
def test_tokens_with_error_response_exits_with_2(response, call_count, message, run_tokens, target_server):
    target_server.override_response = lambda _: response
    status, stdout, stderr = run_tokens("--yes", name="mistral")
    assert (status, stdout, len(target_server.calls)) == (2, "", call_count)
    assert "mistral:letters" in stderr.splitlines()[-1]
    assert message in stderr


def test_tokens_with_changing_overhead_reports_error(run_tokens, target_server):
    cached_response = (200, {}, payloads.build_ollama_body() | {"prompt_eval_count": 2})
    target_server.override_response = lambda _: len(target_server.calls) == 6 and cached_response
    assert "do not depend on the text alone" in run_tokens("--yes", name="ollama")[2]


def test_tokens_with_closed_connection_reports_host(run_tokens, target_server):
    target_server.process_request = lambda request, _: target_server.shutdown_request(request)
    status, _, stderr = run_tokens()
    assert status == 2
    assert "no response from 127.0.0.1" in stderr


def test_default_key_is_not_sent_to_explicit_url(run_tokens, target_server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", API_KEY)
    assert run_tokens(key="")[0] == 0
    assert {call.headers["x-api-key"] for call in target_server.calls} == {None}


def test_proxy_is_used_except_for_loopback(run_tokens, base_server, target_server, monkeypatch):
    with CountingServer() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
        monkeypatch.setenv("no_proxy", "")
        assert (run_tokens()[0], proxy.calls) == (0, [])
        pool = http_client.create_pool("http://llm.test")  # Creating a pool opens no connection.
    assert pool.proxy.url == proxy.url
    assert pool.proxy_headers == {"proxy-authorization": "Basic bWU6cEBzcw=="}


@pytest.mark.parametrize(
    ("value", "environment", "message"),
    [
        ("openai", {}, "expected NAME:MODEL"),
        (API_KEY, {}, "expected NAME:MODEL"),
        (f"openai:m,api_key={API_KEY}", {}, "expected NAME:MODEL"),
        (f"openai:m,key={API_KEY}", {}, "not the key itself"),
        (f"openai:m,url=http://me:{API_KEY}@llm.test", {}, "no password"),
        (f"openai:m,url=http://llm.test?key={API_KEY}", {}, "no query"),
        ("openai:m,url=llm.test:8000", {}, "http or https"),
        ("openai:m", {"OPENAI_BASE_URL": "http://llm.test:port"}, "OPENAI_BASE_URL"),
        ("openai:m", {}, "set OPENAI_API_KEY"),
        ("openai:m", {"OPENAI_API_KEY": f"{API_KEY}\nmore"}, "line break"),
        ("bedrock:m", {}, "AWS_REGION"),
    ],
)
def test_parse_targets_with_invalid_value_names_its_position(value, environment, message):
    with pytest.raises(InputError, match=f"number 2: .*{message}") as exception_info:
        parse_targets(["ollama:m", value], environment)
    assert API_KEY not in str(exception_info.value)


def test_parse_targets_builds_request_urls():
    environment = {
        "AWS_REGION": "eu-west-1",
        "AWS_BEARER_TOKEN_BEDROCK": f"{API_KEY}\r\n",
        "OLLAMA_HOST": "box",
    }
    provider_specs = ["Bedrock:arn:aws:x/y-v1:0", "ollama:llama3:8b", "gemini:models/g, URL=http://llm.test/"]
    targets = parse_targets(provider_specs, environment)
    assert [target.build_url(target.provider.methods[0]) for target in targets] == [
        "https://bedrock-runtime.eu-west-1.amazonaws.com/model/arn%3Aaws%3Ax%2Fy-v1%3A0/count-tokens",
        "http://box:11434/api/chat",
        "http://llm.test/v1beta/models/g:countTokens",
    ]
    assert targets[0].key == API_KEY not in repr(targets)
    with pytest.raises(InputError, match="at least twice"):
        parse_targets(provider_specs[:1], environment)


def test_documented_example_prints_equivalent_cap(input_path, base_server, target_server):
    command, *arguments = shlex.split(
        get_code_block("docs/tokens.md", "sh", "tokens").code.replace("\\\n", "")
    )
    arguments = [item.replace("OLD_MODEL", "words").replace("NEW_MODEL", "letters") for item in arguments]
    environment = {
        "OPENAI_BASE_URL": f"{base_server.url}/v1",
        "ANTHROPIC_BASE_URL": target_server.url,
        "ANTHROPIC_API_KEY": API_KEY,
    }
    result = run_cli(*arguments, env=environment, cwd=input_path.parent)
    cap = math.ceil(700 * len("".join(TEXTS.values())) / len(" ".join(TEXTS.values()).split()))
    assert command == "otel-stopreason"
    assert f"A cap of 700 at openai:words is {cap} at anthropic:letters." in result.stdout
    length = len(TEXTS["non_latin"])
    assert re.search(
        rf"^non-Latin .* 1 +9 +{length} +{length / 9:.2f} +{math.ceil(700 * length / 9)}$",
        result.stdout,
        re.MULTILINE,
    )
    assert target_server.calls[0].headers["x-api-key"] == API_KEY


@pytest.mark.slow
def test_tokens_with_real_server_matches_its_tokenizer(input_path):
    def count_tokens(text):
        with urllib.request.urlopen(f"{url}/tokenize", json.dumps({"content": text}).encode()) as response:
            return len(json.load(response)["tokens"])

    with run_llm_server() as url:
        # Tokenizer, counting endpoint and one-token generation; the last two add a chat template.
        provider_specs = [
            f"openai:smollm2,url={url}/v1",
            f"anthropic:smollm2,url={url}",
            f"mistral:smollm2,url={url}",
        ]
        result = run_cli(
            "tokens", input_path, "--yes", "--json", *(f"--provider={value}" for value in provider_specs)
        )
        expected = {content_type: count_tokens(text) for content_type, text in TEXTS.items()}
    assert result.returncode == 0, result.stderr
    comparisons = json.loads(result.stdout)["comparisons"]
    assert [(item["paid"], item["overhead"] > 5) for item in comparisons] == [(False, True), (True, True)]
    for comparison in comparisons:
        for content_type, count in expected.items():
            assert (
                comparison["content"][content_type]["base_tokens"]
                == comparison["content"][content_type]["tokens"]
                == count
            )
        assert comparison["content"]["all"]["equivalent_cap"] == 1000

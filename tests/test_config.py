"""Tests configuration file parsing and endpoint pattern matching."""

import pytest

from otel_stopreason import StopReasonError
from otel_stopreason._config import CONFIG_VARIABLE, MAX_CONFIG_BYTES, Config, EndpointConfig, load_config
from tests.support.docs import get_code_block

EXAMPLE_CONFIG = get_code_block("docs/configuration.md", "toml").code


@pytest.fixture
def load_config_text(tmp_path):
    def load_config_text(text, encoding="utf-8"):
        path = tmp_path / "stopreason.toml"
        path.write_bytes(text.encode(encoding))
        return load_config(path)

    return load_config_text


@pytest.mark.parametrize(
    ("name", "service", "expected"),
    [
        ("/tickets/{id}/summary", None, EndpointConfig(1024, 0.02)),
        ("/titles/short", None, EndpointConfig(32, 0.2)),
        ("/titles/long", None, EndpointConfig(None, 0.2)),
        ("/titles/short", "shop", EndpointConfig(32, 0.5)),
        ("/invoices", None, EndpointConfig(None, 0.0)),
        ("POST /invoices", None, EndpointConfig(None, 0.0)),
        ("/invoices/7", None, EndpointConfig()),
        (None, None, EndpointConfig()),
    ],
)
def test_find_endpoint_uses_most_specific_value(load_config_text, name, service, expected):
    assert load_config_text(EXAMPLE_CONFIG).find_endpoint(name, service) == expected


def test_find_endpoint_treats_regex_characters_as_text(load_config_text):
    config = load_config_text("[endpoints.'^a+b/(?P<id>\\d.)$']\ncap = 7")
    assert config.find_endpoint("^a+b/(?P<id>\\d.)$").cap == 7
    assert config.find_endpoint("aab/12").cap is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_load_config_windows_file_gives_same_result(load_config_text, encoding):
    windows_text = (
        EXAMPLE_CONFIG.replace("\n", "\r\n").replace("cap =", "Cap =").replace("must_finish", "must-finish")
    )
    assert load_config_text(windows_text, encoding) == load_config_text(EXAMPLE_CONFIG)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[endpoint.a]\ncap = 1", "unknown key endpoint;"),
        ('[endpoints."/a"]\nmax_tokens = 1', 'unknown key endpoints."/a".max_tokens'),
        ("[services.shop]\ncap = 1", 'unknown key services."shop".cap'),
        ('[endpoints."/a"]\ncap = 0', 'endpoints."/a".cap must be a positive integer, not 0'),
        ('[endpoints."/a"]\nthreshold = 2', 'endpoints."/a".threshold must be a ratio'),
        ('[endpoints."/a"]\ncap = 1\nCAP = 2', 'endpoints."/a".CAP is set twice'),
        ('[endpoints."/a"]\nmust_finish = true\nthreshold = "2%"', "both must_finish and a threshold"),
        ('[endpoints]\n"/a" = 512', 'endpoints."/a" must be a table'),
        ('[export]\ngroup_by = "team"', "export.group_by must be a list of strings"),
        ("\n[endpoints./a]", "invalid TOML: .*line 2"),
        pytest.param("#" * (MAX_CONFIG_BYTES + 1), "size exceeds", id="oversized"),
    ],
)
def test_load_config_invalid_file_names_the_cause(load_config_text, text, expected_message):
    with pytest.raises(StopReasonError, match=expected_message):
        load_config_text(text)


def test_load_config_legacy_encoding_names_the_fix(load_config_text):
    with pytest.raises(StopReasonError, match="save the file as UTF-8"):
        load_config_text('[endpoints."résumé"]', "cp1252")


def test_load_config_without_path_reads_environment_variable(monkeypatch, tmp_path):
    assert load_config() == Config()
    monkeypatch.setenv(CONFIG_VARIABLE, str(tmp_path / "absent.toml"))
    with pytest.raises(StopReasonError, match=r"absent\.toml.*No such file"):
        load_config()

"""Tests the structure of the generated dashboards."""

import json
import re
from importlib import import_module
from importlib.util import find_spec
from urllib.parse import urlsplit

import jsonschema
import pytest
import yaml

from otel_stopreason import Cause, Outcome
from otel_stopreason._monitoring.render import render_files
from otel_stopreason._monitoring.settings import Settings
from tests.monitoring.dashboard_files import DASHBOARD_NAMES, find_panel, list_panels
from tests.support.external import get_shared_path, skip_or_fail

RENDERED_FILES = render_files(Settings())
DASHBOARDS = {name: json.loads(RENDERED_FILES[f"dashboards/{name}.json"]) for name in DASHBOARD_NAMES}
parametrize_dashboard = pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)


def get_field_options(panel):
    """Return the options that the panel's overrides set, by field name."""
    options = {}
    for override in panel["fieldConfig"]["overrides"]:
        for name in override["matcher"]["options"]["names"]:
            options.setdefault(name, {}).update(
                {option["id"]: option.get("value") for option in override["properties"]}
            )
    return options


def is_subset(subset, document):
    if isinstance(subset, dict):
        return all(value is None or is_subset(value, document.get(key)) for key, value in subset.items())
    return subset == document


@parametrize_dashboard
def test_dashboard_matches_grafana_schema(dashboard):
    dashboard = json.loads(json.dumps(dashboard))
    # The schema allows only objects as override values, although Grafana's own include units and widths.
    for panel in list_panels(dashboard):
        for override in panel["fieldConfig"]["overrides"]:
            override["properties"] = [{"id": option["id"]} for option in override["properties"]]
    jsonschema.validate(dashboard, json.loads(get_shared_path("grafana/dashboard.schema.json").read_text()))


@parametrize_dashboard
def test_panel_options_are_known_to_foundation_sdk(dashboard):
    """The schema does not cover options and queries. The SDK's models drop the keys that they do not know."""
    if not find_spec("grafana_foundation_sdk"):
        skip_or_fail("the package grafana-foundation-sdk")
    encoder = import_module("grafana_foundation_sdk.cog.encoder").JSONEncoder()

    def assert_round_trip(document, module, class_name):
        model = getattr(import_module(f"grafana_foundation_sdk.models.{module}"), class_name)
        assert is_subset(document, json.loads(encoder.encode(model.from_json(document)))), document

    for panel in list_panels(dashboard):
        assert panel["description"]
        assert_round_trip(panel["options"], panel["type"], "Options")
        if custom_options := panel["fieldConfig"]["defaults"].get("custom"):
            class_name = "TableFieldOptions" if panel["type"] == "table" else "GraphFieldConfig"
            assert_round_trip(custom_options, "common", class_name)
        for target in panel["targets"]:
            assert_round_trip(target, "prometheus", "Dataquery")


def test_links_use_existing_dashboards_and_variables():
    variables = {
        dashboard["uid"]: {variable["name"] for variable in dashboard["templating"]["list"]}
        for dashboard in DASHBOARDS.values()
    }
    assert list(variables) == ["stopreason-overview", "stopreason-endpoint", "stopreason-comparison"]
    rendered_files = render_files(Settings(grafana_url="https://grafana.example"))
    for path in ("dashboards/overview.json", "dashboards/comparison.json", "alerts/rules.yml"):
        links = re.findall(r"/d/([\w-]+)\?(.*)", rendered_files[path])
        assert links
        for uid, query in links:
            assert set(re.findall(r"var-(\w+)", query)) <= variables[uid]


def test_row_link_encodes_every_endpoint_label_and_prevents_decoding():
    [link] = get_field_options(find_panel(DASHBOARDS["overview"], "Endpoints"))["Endpoint"]["links"]
    encoded_labels = re.findall(r"var-(\w+)=\$\{__data.fields.\1:percentencode\}", link["url"])
    assert encoded_labels == list(Settings().endpoint_labels)
    assert urlsplit(link["url"]).fragment == "%"


@parametrize_dashboard
def test_table_with_every_service_label_fits_in_1600_pixels(dashboard):
    for panel in (panel for panel in list_panels(dashboard) if panel["type"] == "table"):
        minimum_width = panel["fieldConfig"]["defaults"]["custom"]["minWidth"]
        column_widths = [
            options.get("custom.width", minimum_width) for options in get_field_options(panel).values()
        ]
        assert sum(column_widths) <= panel["gridPos"]["w"] * 1600 / 24 - 16, panel["title"]


@parametrize_dashboard
def test_label_columns_have_no_unit_or_placeholder(dashboard):
    """With a unit, Grafana shows the cap 4096 as `4.10 K`. A `noValue` text would appear in row links."""
    for panel in (panel for panel in list_panels(dashboard) if panel["type"] == "table"):
        assert "unit" not in panel["fieldConfig"]["defaults"]
        options = get_field_options(panel)
        for field, title in panel["transformations"][-1]["options"]["renameByName"].items():
            assert ("unit" in options[title]) == field.startswith("Value")
            assert options[title]["noValue"] is None


@parametrize_dashboard
def test_ratio_graph_of_zeros_has_axis_below_100_percent(dashboard):
    defaults = [
        panel["fieldConfig"]["defaults"] for panel in list_panels(dashboard) if panel["type"] == "timeseries"
    ]
    assert {
        field_defaults["custom"]["axisSoftMax"]
        for field_defaults in defaults
        if field_defaults["unit"] == "percentunit"
    } == {0.05}


def test_every_outcome_and_cause_has_its_own_color():
    for title, values in (("Truncations by cause", Cause), ("Outcomes", Outcome)):
        options = get_field_options(find_panel(DASHBOARDS["endpoint"], title))
        colors = {value.value: options[value.value]["color"]["fixedColor"] for value in values}
        assert len(set(colors.values())) == len(values)
    assert (colors["complete"], colors["truncated"]) == ("green", "red")


def test_datasource_links_exemplars_to_trace_datasource():
    rendered_files = render_files(Settings(trace_datasource="jaeger"))
    document = yaml.safe_load(rendered_files["dashboards/provisioning/datasources/stopreason.yml"])
    [datasource] = document["datasources"]
    assert datasource["jsonData"]["exemplarTraceIdDestinations"] == [
        {"name": "trace_id", "datasourceUid": "jaeger"}
    ]
    assert find_panel(DASHBOARDS["endpoint"], "Truncation exemplars")["targets"][0]["exemplar"]

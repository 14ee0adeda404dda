"""Builders of Grafana's JSON for panels, variables and dashboards."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from string import ascii_uppercase
from typing import Any, NamedTuple

Json = dict[str, Any]

RATIO, COUNT, TOKENS = "percentunit", "short", "locale"
"""Grafana units. `TOKENS` shows every digit, where `COUNT` would show a cap of 1024 as `1.02 K`."""

NOT_REPORTED = "Not reported"
"""The text of a panel whose query is empty if responses have no token counts."""
NONE_RECORDED = "None recorded"
"""The text of a panel whose query is also empty for a healthy service."""

_DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_WIDTH = 24
_RATIO_AXIS_SOFT_MAX = 0.05


class Column(NamedTuple):
    """A table column that shows the value of `query`, or else the label `label`."""

    title: str
    width: int | None = None
    """The column width in pixels. Columns without a width divide the remaining space."""
    label: str = ""
    query: str = ""
    unit: str = COUNT
    red_from: float | None = None
    """The lowest value that is shown in red."""
    is_red: bool = False
    """Whether every cell is shown in red."""
    url: str = ""


class Row(NamedTuple):
    """A horizontal row of panels, with equal widths by default."""

    height: int
    panels: Sequence[Json]
    widths: Sequence[int] = ()


class Section(NamedTuple):
    """A group of panel rows under one heading."""

    title: str
    rows: Sequence[Row]
    collapsed: bool = False


def build_stat(
    title: str, description: str, query: str, unit: str, red_from: float | None = None, **defaults: Any
) -> Json:
    """Return a panel that shows one number. `defaults` are Grafana's field options."""
    last_value = {"calcs": ["lastNotNull"], "values": False}
    options = {"reduceOptions": last_value, "graphMode": "none", "colorMode": "value"}
    defaults = {"unit": unit, **_build_threshold_color(red_from), **defaults}
    return _build_panel("stat", title, description, [_build_instant_target(query)], options, defaults)


def build_graph(
    title: str,
    description: str,
    queries_by_legend: Mapping[str, str],
    unit: str,
    colors: Mapping[str, str] | None = None,
    *,
    exemplars: bool = False,
    **defaults: Any,
) -> Json:
    """Return a time series panel: stacked bars if `unit` is `COUNT`, else lines. `colors` is by legend."""
    targets = [
        {"expr": query, "legendFormat": legend, "range": True, "exemplar": exemplars}
        for legend, query in queries_by_legend.items()
    ]
    options = {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    style: Json = {"drawStyle": "line", "lineWidth": 2, "showPoints": "auto", "pointSize": 3}
    if unit == COUNT:
        style = {"drawStyle": "bars", "lineWidth": 0, "fillOpacity": 90, "stacking": {"mode": "normal"}}
    # Without a soft maximum, Grafana gives a series of zeros an axis up to 100, which is 10000% for a ratio.
    style["axisSoftMax"] = _RATIO_AXIS_SOFT_MAX if unit == RATIO else 5
    defaults = {"unit": unit, "min": 0, "custom": style, **defaults}
    overrides = _build_color_overrides(colors or {})
    return _build_panel("timeseries", title, description, targets, options, defaults, overrides)


def build_heatmap(title: str, description: str, query: str, bucket_unit: str) -> Json:
    """Return a heatmap of the cumulative histogram buckets that `query` returns."""
    options = {
        "calculate": False,
        "color": {"mode": "scheme", "scheme": "Oranges", "steps": 64},
        "filterValues": {"le": 1e-9},
        "rowsFrame": {"layout": "le"},
        "yAxis": {"unit": bucket_unit},
    }
    targets = [{"expr": query, "format": "heatmap", "legendFormat": "{{le}}", "range": True}]
    defaults = {"unit": COUNT, "noValue": NOT_REPORTED}
    return _build_panel("heatmap", title, description, targets, options, defaults)


def build_table(
    title: str,
    description: str,
    columns: Sequence[Column],
    sort_by: str,
    label_queries: Sequence[str] = (),
    empty_text: str = NONE_RECORDED,
    descending: bool = True,
) -> Json:
    """Return a table with a row for each label set, sorted by the column titled `sort_by`.

    `label_queries` add their labels to the rows, but their values are not shown. Every query must have a
    result for every row: if its results all lack a label, Grafana merges them into unrelated rows.
    """
    queries = [*(column.query for column in columns if column.query), *label_queries]
    # Grafana appends the refId to the name of a value field only if there are several queries.
    value_names = iter(
        [f"Value #{ref_id}" for ref_id in ascii_uppercase[: len(queries)]] if queries[1:] else ["Value"]
    )
    columns_by_field = {column.label or next(value_names): column for column in columns}
    organize_options = {
        "excludeByName": dict.fromkeys(["Time", *value_names], True),
        "indexByName": {field: index for index, field in enumerate(columns_by_field)},
        "renameByName": {field: column.title for field, column in columns_by_field.items()},
    }
    # `noValue` is the text of an empty table, but it would also fill empty cells and their links.
    overrides = [_build_override([column.title for column in columns], {"noValue": None})]
    overrides += [_build_override([column.title], _build_column_options(column)) for column in columns]
    targets = [_build_instant_target(query, format="table") for query in queries]
    options = {
        "showHeader": True,
        "cellHeight": "sm",
        "sortBy": [{"displayName": sort_by, "desc": descending}],
    }
    cell_defaults = {"cellOptions": {"type": "auto"}, "minWidth": 70, "width": None}
    panel = _build_panel(
        "table",
        title,
        description,
        targets,
        options,
        {"noValue": empty_text, "custom": cell_defaults, **_build_threshold_color(None)},
        overrides,
    )
    transformations = [{"id": "merge", "options": {}}, {"id": "organize", "options": organize_options}]
    return panel | {"transformations": transformations}


def build_variable(name: str, label: str, selector: str, title: str = "", *, multi: bool = True) -> Json:
    """Return a variable that offers the values of `label` among the series that `selector` matches."""
    return {
        "type": "query",
        "name": name,
        "label": title or format_label_title(label),
        "datasource": _DATASOURCE,
        "query": f"label_values({selector}, {label})",
        "refresh": 2,  # Refresh on time range change.
        "sort": 1,  # Alphabetical order.
        "multi": multi,
        "includeAll": True,
        "allValue": ".*",  # Also matches series without the label.
        "current": {"text": "All", "value": "$__all"},
    }


def format_label_title(label: str) -> str:
    """Return a label's name as a title, such as `Prompt version`."""
    return label.replace("_", " ").capitalize()


def build_dashboard(name: str, description: str, variables: list[Json], sections: Iterable[Section]) -> Json:
    """Return the dashboard with the UID `stopreason-<name>`."""
    datasource = {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"}
    return {
        "uid": f"stopreason-{name}",
        "title": f"Stop reasons: {name}",
        "description": description,
        "tags": ["stopreason"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "time": {"from": "now-3h", "to": "now"},
        "refresh": "1m",
        "annotations": {"list": []},
        "links": [_build_link("Stop reasons", "dashboards", tags=["stopreason"])],
        "templating": {"list": [datasource, *variables]},
        "panels": _position_panels(sections),
    }


def _position_panels(sections: Iterable[Section]) -> list[Json]:
    """Return the panels with their `id` and `gridPos`. A collapsed heading contains its panels."""
    panels: list[Json] = []
    panel_ids = count(1)
    section_y = 0
    for section in sections:
        row_panel: Json = {
            "id": next(panel_ids),
            "type": "row",
            "title": section.title,
            "collapsed": section.collapsed,
        }
        row_panel |= {"panels": [], "gridPos": {"x": 0, "y": section_y, "w": _GRID_WIDTH, "h": 1}}
        panels.append(row_panel)
        parent_panels = row_panel["panels"] if section.collapsed else panels
        row_y = section_y + 1
        for row in section.rows:
            widths = row.widths or [_GRID_WIDTH // len(row.panels)] * len(row.panels)
            for index, panel in enumerate(row.panels):
                grid_position = {"x": sum(widths[:index]), "y": row_y, "w": widths[index], "h": row.height}
                parent_panels.append({"id": next(panel_ids), **panel, "gridPos": grid_position})
            row_y += row.height
        section_y = section_y + 1 if section.collapsed else row_y
    return panels


def _build_panel(
    panel_type: str,
    title: str,
    description: str,
    targets: Iterable[Json],
    options: Json,
    defaults: Json,
    overrides: Iterable[Json] = (),
) -> Json:
    return {
        "type": panel_type,
        "title": title,
        "description": description,
        "datasource": _DATASOURCE,
        "interval": "1m",  # The recorded counts are per minute.
        "targets": [
            {"refId": ascii_uppercase[index], "datasource": _DATASOURCE, **target}
            for index, target in enumerate(targets)
        ],
        "options": options,
        "fieldConfig": {"defaults": {"noValue": "No data", **defaults}, "overrides": list(overrides)},
    }


def _build_instant_target(query: str, **options: str) -> Json:
    return {"expr": query, "instant": True, "range": False, **options}


def _build_threshold_color(red_from: float | None) -> Json:
    threshold_steps: list[Json] = [{"color": "text", "value": None}]
    if red_from is not None:
        threshold_steps.append({"color": "red", "value": red_from})
    return {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": threshold_steps}}


def _build_fixed_color(color: str) -> Json:
    return {"mode": "fixed", "fixedColor": color}


def _build_column_options(column: Column) -> Json:
    options: Json = {"custom.width": column.width} if column.width else {}
    if column.query:  # With a unit, Grafana would reformat a label that looks like a number.
        options["unit"] = column.unit
        if column.unit == RATIO:
            options["decimals"] = 1
    if column.red_from is not None:
        options |= {"custom.cellOptions": {"type": "color-text"}, **_build_threshold_color(column.red_from)}
    if column.is_red:
        options |= {"custom.cellOptions": {"type": "color-text"}, "color": _build_fixed_color("red")}
    if column.url:
        options["links"] = [_build_link("Open this endpoint", "link", url=column.url)]
    return options


def _build_color_overrides(colors: Mapping[str, str]) -> list[Json]:
    return [_build_override([name], {"color": _build_fixed_color(color)}) for name, color in colors.items()]


def _build_override(field_names: list[str], options: Json) -> Json:
    """Return an override that sets `options` on the named fields. A value of `None` removes the option."""
    properties = [
        {"id": key} if value is None else {"id": key, "value": value} for key, value in options.items()
    ]
    return {"matcher": {"id": "byNames", "options": {"names": field_names}}, "properties": properties}


def _build_link(title: str, link_type: str, **options: Any) -> Json:
    required_by_schema = {"tooltip": "", "tags": [], "asDropdown": False, "targetBlank": False}
    link = {"title": title, "type": link_type, "icon": "dashboard", "includeVars": True, "keepTime": True}
    return link | required_by_schema | options

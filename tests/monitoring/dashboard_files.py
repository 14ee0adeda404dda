"""Loads the committed dashboards, and finds panels in a dashboard."""

import json

from tests.support.external import ROOT

DASHBOARD_NAMES = ("overview", "endpoint", "comparison")


def load_dashboard(name):
    return json.loads((ROOT / f"dashboards/{name}.json").read_text())


def list_panels(dashboard):
    """Return the panels that have queries, including those in collapsed rows."""
    return [
        panel
        for top_level_panel in dashboard["panels"]
        for panel in top_level_panel.get("panels", [top_level_panel])
    ]


def find_panel(dashboard, title):
    [panel] = [panel for panel in list_panels(dashboard) if panel["title"] == title]
    return panel

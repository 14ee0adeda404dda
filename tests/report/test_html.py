"""The HTML report, as Chromium renders it."""

import pytest

from tests.report.samples import RANKED_ENDPOINTS, build_markup_records, build_mixed_records
from tests.support.external import find_executable
from tests.support.journal_samples import build_clamp_incident

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    executable = find_executable("chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser, diagnose, tmp_path):
    """A function that opens the report. The page must request nothing else and log nothing."""
    page, events, path = browser.new_page(), [], tmp_path / "report.html"
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def open_page(*arguments):
        assert diagnose.run(*arguments, "--html", path).status == 0
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert events == [path.as_uri()]


def test_page_of_clamp_incident_draws_histogram_to_scale(open_report):
    page = open_report(build_clamp_incident(), "--configured-cap", 1024)
    assert page.inner_text("h1") == "1,200 generations, 49 truncated (4.1%)"
    assert page.locator(".finding h3").all_inner_texts() == [
        "The sent cap differs from the configured cap",
        "Long responses exceed the cap",
    ]
    assert page.inner_text("tr.limit").split() == ["512", "47", "wall"]
    row = page.locator(".bars tr").nth(3)
    width_per_response = row.locator("i").bounding_box()["width"] / int(row.locator("td").nth(1).inner_text())
    assert page.locator("tr.limit i").bounding_box()["width"] == pytest.approx(
        47 * width_per_response, rel=0.03
    )


def test_page_has_terminal_order_and_start_times(open_report):
    records = build_mixed_records()
    page = open_report(records)
    links = page.locator(".summary a")
    assert links.all_inner_texts() == RANKED_ENDPOINTS
    target_headings = [page.inner_text(f"{link.get_attribute('href')} h2") for link in links.all()]
    assert (
        target_headings
        == page.locator(".group h2").all_inner_texts()
        == [f"{name} (m)" for name in RANKED_ENDPOINTS]
    )
    change_index = [record["cap"] for record in records].index(512)
    assert page.locator("time").first.get_attribute("datetime") == records[change_index]["time"]
    axis_box, bar_box = (page.locator(selector).first.bounding_box() for selector in (".period", ".period i"))
    assert (bar_box["x"] - axis_box["x"]) / axis_box["width"] == pytest.approx(
        change_index / len(records), abs=0.03
    )


def test_page_with_markup_in_names_shows_text_and_fits_narrow_viewport(open_report):
    page = open_report(build_markup_records(), "--compare", "model")
    assert page.locator("img, script").count() == 0
    assert "</td></svg></title><img/src=x>{{7*7}}" in page.inner_text(".group h2")
    assert [curve.bounding_box()["height"] > 50 for curve in page.locator(".curve").all()] == [True, True]
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 400

"""A model's report.html, in Chromium."""

import pytest
from conftest import MARKUP_FILE_NAME


@pytest.fixture
def open_report(browser):
    """Yield a function that opens a model's report. Any dialog, error, console message or request fails the test."""
    page = browser.new_page()
    unexpected_events = []

    def record_dialog(dialog):
        unexpected_events.append(dialog.message)
        dialog.dismiss()

    def record_request(request):
        if not request.url.endswith("report.html"):
            unexpected_events.append(request.url)

    def load_page(model):
        page.goto((model.path / "report.html").as_uri())
        return page

    page.on("dialog", record_dialog)
    page.on("pageerror", unexpected_events.append)
    page.on("console", lambda message: unexpected_events.append(message.text))
    page.on("request", record_request)
    yield load_page
    assert not unexpected_events


def test_report_loads_all_graph_figures(open_report, model):
    page = open_report(model)
    plane_count = page.locator(".plane").count()
    assert plane_count >= 4
    assert page.locator(".strip").count() > 2 * plane_count
    assert page.evaluate("() => [...document.images].every((image) => image.naturalWidth > 0)")
    assert "the file is empty" in page.inner_text("body")


def test_report_escapes_html_in_file_names(open_report, azimuth_model):
    page = open_report(azimuth_model)
    assert "<script>alert(1)<.png" in page.inner_text("body")
    assert page.locator("script").count() == 1
    titles = page.locator("[title]").evaluate_all("elements => elements.map((element) => element.title)")
    assert any(title.endswith(MARKUP_FILE_NAME) for title in titles)


def test_dragging_left_increases_spin_azimuth(open_report, azimuth_model):
    page = open_report(azimuth_model)
    frame = page.locator("#viewer img:visible")
    box = page.locator("#viewer").bounding_box()
    initial_azimuth = float(frame.get_attribute("data-azimuth"))
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 200, box["y"] + 100, steps=5)
    assert 40 < float(frame.get_attribute("data-azimuth")) - initial_azimuth < 120


def test_coverage_plot_and_confidence_slider_filter_images(open_report, azimuth_model):
    page = open_report(azimuth_model)
    visible_figures = page.locator("#browser figure:visible")
    page.click("#coverage g[data-azimuth='90'] .outline", force=True)
    azimuths = visible_figures.evaluate_all("figures => figures.map((figure) => +figure.dataset.azimuth)")
    assert azimuths
    assert all(abs(azimuth - 90) <= 7.5 for azimuth in azimuths)
    page.fill("#max-confidence", "0.05")
    assert visible_figures.count() == 0

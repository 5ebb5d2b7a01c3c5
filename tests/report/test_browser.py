import pytest

from prefect_calibration.demo import MONITORS, build_demo
from tests.live.browser import chromium
from tests.report.pages import report_of
from tests.site import run

pytestmark = pytest.mark.slow

CUT_OFF = """() => [...document.querySelectorAll('svg text')].filter(text => {
    const [inner, outer] = [text, text.ownerSVGElement].map(each => each.getBoundingClientRect());
    return inner.left < outer.left - 1 || inner.right > outer.right + 1
        || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1;
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory, eventful_site):

    configs = build_demo(tmp_path_factory.mktemp("demo"))
    for config in configs:
        run(config)
    report_of(eventful_site)
    demo = {config.stem: config.with_suffix(".html") for config in configs}
    return {**demo, "eventful": eventful_site.folder / "out.html"}


@pytest.fixture(scope="module")
def browser(reports):
    with chromium() as launched:
        yield launched


@pytest.mark.parametrize("name", [*MONITORS, "eventful"])
def test_a_report_opens_offline_fits_the_screen_and_prints(browser, reports, name):
    page = browser.new_page(offline=True)
    complaints, requests = [], []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(reports[name].as_uri())
    for width in (1200, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CUT_OFF) == []
    assert page.locator("svg").count() >= 8
    assert 3 <= page.pdf(format="A4").count(b"/Type /Page\n") <= 10
    assert (complaints, requests) == ([], [reports[name].as_uri()])

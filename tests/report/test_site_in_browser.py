"""A site in Chromium, from its files and from a web server."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urldefrag

import pytest

from tests.live.browser import chromium
from tests.report.fleet import fleet
from tests.report.test_browser import CUT_OFF
from tests.report.test_team import command
from tests.site import week

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sites(tmp_path_factory, eventful_site):
    folder = tmp_path_factory.mktemp("sites")
    configs = [*fleet(folder, 9), eventful_site.config, folder / "absent.yml"]
    command("report", *configs, "-o", folder / "now")
    command("report", *configs[1:4], "--from", week(5), "-o", folder / "review")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "now": (folder / "now").as_uri(),
            "review": f"http://127.0.0.1:{server.server_port}/review",
        }
        server.shutdown()


@pytest.mark.parametrize(("name", "pages"), [("now", 11), ("review", 4)])
def test_every_link_leads_somewhere_and_nothing_else_is_asked_for(sites, name, pages):
    with chromium() as browser:
        page = browser.new_page(offline=name == "now")
        complaints, requests = [], set()
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.on("request", lambda request: requests.add(urldefrag(request.url).url))
        waiting, seen = {f"{sites[name]}/index.html"}, set()
        while waiting:
            seen.add(link := min(waiting))
            assert link.startswith(f"{sites[name]}/")
            page.goto(link)
            if urldefrag(link).fragment:
                assert page.locator(":target").count() == 1, link
            else:
                assert page.locator("h1").count() == 1
                for width in (1200, 800, 360):
                    page.set_viewport_size({"width": width, "height": 800})
                    assert page.evaluate("document.documentElement.scrollWidth") <= width, link
                    assert page.evaluate(CUT_OFF) == [], link
            waiting = (waiting | set(page.evaluate("[...document.links].map(a => a.href)"))) - seen
    assert complaints == []
    assert requests == {urldefrag(link).url for link in seen} and len(requests) == pages

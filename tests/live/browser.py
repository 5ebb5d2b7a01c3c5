"""A person at Prefect's UI, in a real browser."""

import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path

from playwright.sync_api import TimeoutError as NoAnswer
from playwright.sync_api import sync_playwright

from tests.site import needs

QUIET = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]
# Prefect's UI would fetch the logos of blocks from the internet.
QUIET += ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    needs(shutil.which("chromium"), "chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


class Person:
    """Set CALIBRATION_TEST_SCREENSHOTS to a folder to keep a picture of each screen."""

    def __init__(self, browser, server):
        self.server = server
        self.page = browser.new_page(viewport={"width": 1200, "height": 1150})
        self.page.set_default_timeout(120_000)
        # Pytest shows these lines if the test fails.
        self.page.on("response", lambda reply: reply.ok or print(reply.status, reply.url))

    def open(self, address):
        self.page.goto(address if address.startswith("http") else self.server.ui + address)

    def sees(self, text, screenshot=None):
        self.page.get_by_text(text).first.wait_for()
        if screenshot and (folder := os.environ.get("CALIBRATION_TEST_SCREENSHOTS")):
            self.page.wait_for_timeout(1500)
            self.page.screenshot(path=Path(folder, f"{screenshot}.png"))

    def types(self, **fields):
        for title, text in fields.items():
            self.page.get_by_role("textbox", name=title.replace("_", " ")).fill(text)

    def clicks(self, name, role="button"):
        self.page.get_by_role(role, name=name, exact=True).last.click()

    def submits(self, name, endpoint):
        """Press a form's button, and press it again if the server was too busy to take the form."""

        def is_answer(reply):
            return reply.request.method == "POST" and reply.url.rstrip("/").endswith(endpoint)

        for _ in range(4):
            with suppress(NoAnswer):
                with self.page.expect_response(is_answer) as answer:
                    self.clicks(name)
                if answer.value.status < 500:
                    assert answer.value.ok, answer.value.text()
                    return
        raise AssertionError(f"{name} had no effect: {self.page.inner_text('body')}")

    def opens_the_form(self, address):
        self.open(address)
        self.sees("Suspended")
        self.page.get_by_role("button", name="Open menu").first.click()
        self.clicks("Resume", "menuitem")

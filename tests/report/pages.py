"""Reading a report back, and a monitor to which everything has happened."""

from html.parser import HTMLParser

import numpy as np
import pandas as pd

from tests.site import START, shift, stream, week

SCRIPT = "<script>alert(1)</script>"
NAMES = [SCRIPT, '"$x^2$" & $\\bad{', "東京 " + "long" * 30]


class Report(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.html, self.elements, self.tables, self._texts = html, [], {}, []
        self._rows = self._cell = None
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag == "table":
            self._rows = self.tables[dict(attributes)["aria-label"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell = True
            self._rows[-1].append("")

    def handle_endtag(self, tag):
        self._cell = self._cell and tag not in ("td", "th")

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)
        if self._cell:
            self._rows[-1][-1] += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def table(self, title):
        return pd.DataFrame(self.tables[title][1:], columns=self.tables[title][0])


def report_of(site):
    path = site.folder / "out.html"
    result = site.command("report", "CONFIG", "-o", path)
    assert (result.exit_code, result.stdout) == (0, f"{path}\n")
    return Report(path.read_text(encoding="utf-8"))


def eventful(site):
    """Week 4 is empty, drift begins in week 5 and is corrected, and week 12 lacks outcomes."""
    data = stream(14, 1500, truth=shift(-0.8, 5), seed=3)
    random = np.random.default_rng(0)
    data["site"] = random.choice(NAMES, len(data))
    data.loc[::500, "site"] = "tiny"
    data.loc[len(data) - 3 :, "site"] = "rare disease"
    is_high = data.risk + random.normal(0, 0.2, len(data)) > 0.4
    data["ward"] = np.where(is_high, "$x$ 集中 <b>", "general")
    number = (data["at"] - pd.Timestamp(START)).dt.days // 7
    data.loc[(number == 12) & (data.id % 2 == 0), "died"] = np.nan
    site.load(data[number != 4])
    site.set(
        segments=["site"],
        features=["ward", "site"],
        recalibration={"logged": "raw", "approval": "auto"},
    )
    site.run(as_of=week(10))
    site.run()
    return site

"""The report, from a real database. One test lets a browser read it."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from tuner.core import registry
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Device, Target
from tuner.core.trial import Outcome, Phase, Trial, Winner
from tuner.db import Store
from tuner.db.queue import ClaimFilter
from tuner.report import chart, findings
from tuner.report.findings import Point
from tuner.report.limits import peaks_of

LINEAR, CARD = registry.find("linear"), Target.parse("sm_90:132")
MARKUP = "</title><img src=x onerror='document.title=1'><script>document.title=2</script>{{ 7*7 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._texts = [], set(), []
        self.feed(html)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self._texts.append(data)


def key(m, n=4096):
    return Key.of(LINEAR, LINEAR.shape({"m": m, "n": n, "k": 4096, "dtype": "bf16"}), CARD)


def winner(its_key, time_us, default_us, reason="it won"):
    return Winner(its_key, Config(block_m=16), time_us, default_us, 1e-3, reason)


@pytest.fixture
def filled(site):
    """Two winners of one layer, a wrong candidate, a waiting job and one that cannot be tuned."""
    with Store(Home(site.home)) as store:
        store.queue.report({key(1): 9, key(2): 1, key(4): 1}, {key(4): MARKUP})
        job = store.queue.claim(
            "test", ClaimFilter([str(CARD)], key(1).build, [key(1).source]), "0"
        )
        store.results.record(job, Trial(Config(block_m=16), Phase.SEARCH, Outcome.OK, 14.0))
        wrong = Trial(Config({MARKUP: 1}), Phase.SEARCH, Outcome.WRONG, detail=MARKUP)
        store.results.record(job, wrong)
        store.results.promote(job, winner(key(1), 14.0, 14.0, MARKUP), ["m"])
        with store.database.write() as connection:
            store.results.put(connection, [(winner(key(4096), 278.0, 1112.0), ["m"])])
        yield store


def test_the_figures(site, filled):
    text = Page(site.run("report -").stdout).text
    # 32 MiB of weights take 7 us at 4800 GB/s, and 137 GFLOP take 139 us at 989 TFLOP/s.
    assert "2 winners in 1 layer 2.00× the default's speed (geomean) 50% of the hardware's" in text
    assert "1 candidates rejected in 2 trials" in text
    assert "sm_90:132 linear 2 0 1 1" in text
    assert "m=4096 1.11 ms 278 µs 4.00× – 50%" in text
    assert "NVIDIA H200" in text
    halved = Page(site.run("report - --bandwidth 2400 --tflops 494.5").stdout).text
    assert "100% of the hardware's" in halved


def test_stored_text_stays_text_and_nothing_is_loaded(site, filled):
    foreign = Key(str(CARD), MARKUP, json.dumps({MARKUP: MARKUP, "m": None}), "old", "triton-3.0.0")
    with filled.database.write() as connection:
        filled.results.put(connection, [(winner(foreign, 1.0, None), [])])
    html = site.run("report -").stdout
    page = Page(html)
    assert page.text.count(MARKUP) >= 5
    assert "outdated" in page.text
    assert not {"img", "script", "link", "iframe"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes
    assert not re.search(r"url\(|@import|https?:", html)


def test_a_models_report_counts_what_is_missing(site, filled, tmp_path):
    config = {"model_type": "bert", "hidden_size": 4096, "num_heads": 32, "num_hidden_layers": 1}
    (tmp_path / "wide.json").write_text(json.dumps(config))
    words = "report - --target sm_90:132 --dtype bf16 --max-num-batched-tokens 8 --model"
    text = Page(site.run(words, tmp_path / "wide.json").stdout).text
    assert "tuner report: wide " in text
    assert "sm_90:132 o_proj 1 0 1 1 1 " in text
    assert "sm_90:132 qkv_proj 0 0 0 0 4 " in text


def test_outdated_winners_are_counted_apart_until_they_are_superseded(site, filled):
    old = [winner(key(m)._replace(build="triton-3.0.0"), 1.0, 100.0) for m in (1, 2, 64)]
    with filled.database.write() as connection:
        filled.results.put(connection, [(each, ["m"]) for each in old])
    text = Page(site.run("report - --target h200").stdout).text
    assert "2 winners in 1 layer 2 outdated winners" in text and "2.00× the default's speed" in text
    assert "sm_90:132 linear 2 2 0 1" in text, "the job of m=2 is that of an outdated shape"


def test_layers_that_are_not_drawn_still_count(filled, monkeypatch):
    with filled.database.write() as connection:
        filled.results.put(connection, [(winner(key(1, n=64), 1.0, 16.0), ["m"])])
    monkeypatch.setattr(findings, "MAX_LAYERS", 1)
    found = findings.gather(filled, None, None, lambda _: None)
    assert [len(layer.points) for layer in found.layers] == [2] and found.layers_left_out == 1
    assert (found.winners, found.layer_count) == ({"tuned": 3}, 2)
    assert found.mean_gain == pytest.approx(4)


def test_an_empty_home_gives_a_page_and_stays_empty(site, tmp_path):
    site.run("report", tmp_path / "new/r.html")
    assert "Nothing has been tuned" in (tmp_path / "new/r.html").read_text()
    assert not (site.home / "tuner.db").exists()
    assert "must be a positive number" in site.refusal("report - --bandwidth nan")


def test_the_limit_is_that_of_the_card_that_is_here():
    here = [Device(0, CARD, "NVIDIA H100 80GB HBM3", "a")]
    assert peaks_of(str(CARD), here, None, None).gigabytes_per_second == 3350
    assert peaks_of("gfx942:38", here, None, None) is None


def test_a_chart_is_logarithmic_and_keeps_its_markers_inside():
    points = [Point(winner(key(m), 10.0 * m, None), "", m, None) for m in (1, 16, 256)]
    first, middle, last = chart.lay_out(points).series["tuned"]
    assert middle[:2] == pytest.approx(((first.x + last.x) / 2, (first.y + last.y) / 2), abs=0.1)
    assert chart.LEFT <= first.x < last.x <= chart.RIGHT
    assert chart.TOP <= last.y < first.y <= chart.BOTTOM
    (alone,) = chart.lay_out(points[:1]).series["tuned"]
    assert chart.TOP < alone.y < chart.BOTTOM
    assert not chart.lay_out(points + points).joined


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_builds_the_page_that_was_written(site, filled, tmp_path):
    path = tmp_path / "r.html"
    site.run("report", path)
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'profile'}"]
    shown = subprocess.run(
        [*command, *offline, "--dump-dom", path.as_uri()],
        capture_output=True,
        text=True,
        check=True,
    )
    built, written = Page(shown.stdout), Page(path.read_text())
    assert built.text == written.text
    assert [tag for tag in built.tags if tag != "tbody"] == written.tags
    assert built.tags.count("polyline") == 3

"""report.html in headless Chromium."""

import contextlib
import re
import shlex

import pytest
from playwright.sync_api import sync_playwright

from support import cli, hostile
from support.needs import program
from support.synthetic import damaged_exchange, write_run
from toolsoak.commands.report import conclude
from toolsoak_validators import judge_exchange

VERDICTS = ("pass", "fail", "inconclusive")


def speculating(level, seconds):
    """The counters start again after 40 s, as they do when the server restarts."""
    up = seconds % 40
    counters = {"preemptions": up, "draft_tokens": 100 * up, "accepted_tokens": 75 * up}
    return {"running": min(level, 100), "waiting": max(0, level - 100), "kv_cache": 0.5} | counters


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    write_run(folder / "pass", 9000, 0, sample=lambda *_: {})
    write_run(folder / "fail", 9000, 0.25, sample=speculating, api_key_env="KEY", header_names=["x-team"])
    write_run(folder / "inconclusive", 90, 0)
    write_run(folder / "errors", 9000, 0.2, fault="error")
    write_run(folder / "tolerated", 9000, 0.002, max_corruption_rate=0.05)
    write_run(folder / "empty", 0)
    write_run(folder / "many", 12_000, 0.3, levels=range(1, 201))
    hostile.write_hostile_run(folder / "hostile")
    for run in folder.iterdir():
        conclude(run)
    return folder


@pytest.fixture(scope="module")
def show(runs):
    """Opens a run's report, and fails the test if the page asks for anything else or logs a complaint."""
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])

        @contextlib.contextmanager
        def opened(name, scheme="light", width=1100):
            # Without the page's own policy, which would hide a request or a script that got in.
            page = browser.new_page(
                color_scheme=scheme, viewport={"width": width, "height": 900}, offline=True, bypass_csp=True
            )
            url, seen = (runs / name / "report.html").as_uri(), []
            page.on("request", lambda request: seen.append(request.url))
            page.on("console", lambda message: seen.append(message.text))
            page.goto(url)
            yield page
            assert seen == [url]
            page.close()

        yield opened
        browser.close()


def figure(page, title):
    return page.locator("figure", has=page.locator("figcaption b", has_text=re.compile(f"^{re.escape(title)}$")))


def scale(chart):
    """From a height on the screen to the value that the chart's axis gives it."""
    lines = chart.locator(".gridline").evaluate_all(
        "all => all.map(one => [one.getBoundingClientRect().y, one.nextSibling.textContent])"
    )
    (floor, _), (top, most) = lines[0], lines[-1]
    return lambda y: (floor - y) / (floor - top) * float(most.strip("%").replace(",", ""))


def boxes(locator):
    return locator.evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")


RATE_CHART = "Fault rate by concurrency, with 95% bounds"


@pytest.mark.parametrize("verdict", VERDICTS)
def test_the_first_screen_has_the_verdict_and_the_chart(show, runs, verdict):
    summary = cli.summary(runs / verdict)
    with show(verdict) as page:
        assert page.inner_text("h1") == f"{verdict.upper()} {summary['headline']}"
        assert boxes(figure(page, RATE_CHART))[0]["bottom"] < boxes(page.locator(".tiles"))[0]["bottom"] < 900
        assert set(summary["reasons"]) <= set(page.locator("#reasons li").all_inner_texts())
        assert (page.locator(".corrupt, .alarm, tr.fail").count() > 0) == (verdict == "fail")
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")


def test_the_chart_draws_the_summarys_rates_and_bounds(show, runs):
    rates = [stage["corruption"] for stage in cli.summary(runs / "fail")["stages"][:-1]]
    with show("fail") as page:
        chart = figure(page, RATE_CHART)
        value, curve = scale(chart), chart.locator(".plot.corrupt:not(.hollow)")
        dots, bars = boxes(curve.locator("circle")), boxes(curve.locator("path"))
        drawn = [value(y) for d, b in zip(dots, bars, strict=True) for y in (d["y"] + 4, b["bottom"], b["top"])]
        assert drawn == pytest.approx([100 * rate[key] for rate in rates for key in ("rate", "low", "high")], abs=0.2)
        [line], [band] = boxes(curve.locator("polyline")), boxes(chart.locator(".band"))
        assert (line["left"], line["right"]) == pytest.approx((dots[0]["x"] + 4, dots[-1]["x"] + 4), abs=1)
        assert dots[2]["x"] < band["x"] < dots[3]["x"], "the onset lies between levels 8 and 16"
        assert value(boxes(chart.locator(".rule"))[0]["y"]) == pytest.approx(0, abs=0.2)


def test_the_chart_shows_what_decided(show):
    with show("errors") as page:
        assert figure(page, RATE_CHART).locator(".plot.error:not(.hollow) path").count() == 8
    with show("tolerated") as page:
        chart = figure(page, RATE_CHART)
        assert scale(chart)(boxes(chart.locator(".rule"))[1]["y"]) == pytest.approx(5, abs=0.1)


def test_the_timeline_has_the_servers_own_series(show, runs):
    def extent(title, colour="series0"):
        chart = figure(page, title)
        [line] = boxes(chart.locator(f".plot.{colour} polyline"))
        return [scale(chart)(line[edge]) for edge in ("bottom", "top")]

    with show("fail") as page:
        assert extent("Concurrency", "target")[1] == pytest.approx(256, abs=2)
        assert extent("Concurrency")[1] == pytest.approx(100, abs=2)
        assert extent("Concurrency", "series1")[1] == pytest.approx(156, abs=2)
        assert extent("vLLM's KV cache") == pytest.approx([50, 50], abs=1)
        assert extent("vLLM's speculative tokens") == pytest.approx([75, 75], abs=1)
        seconds = cli.summary(runs / "fail")["seconds"]
        assert extent("vLLM's preemptions since the run began")[1] == pytest.approx(seconds, rel=0.1)
    with show("pass") as page:
        assert "None of vLLM's own metrics was sampled." in page.inner_text("body")


def test_an_example_marks_the_damage_and_says_how_to_replay_it(show, runs):
    with show("fail") as page:
        example = page.locator("article")
        assert example.locator("mark").inner_text() == '<｜DSML｜invoke name="read_file">'
        _, parsed, expected, prompt, command = example.locator("pre").all_text_contents()
        assert (parsed, expected, prompt) == ("none", 'read_file {"path": "a.py"}', "Read a.py")
        access = ["--api-key-env", "KEY", "--header", "x-team=VALUE"]
        assert shlex.split(command) == ["toolsoak", "reproduce", str(runs / "fail"), "--id", "damaged", *access]
        assert f"Next test: {judge_exchange(damaged_exchange()).findings[0].next_test}" in example.inner_text()


def test_server_text_stays_text(show):
    with show("hostile") as page:
        assert page.locator("#injected, img, script, body a:not(nav a)").count() == 0
        start = hostile.TEXT.partition("\x1b")[0]
        assert start in page.title() and start in page.inner_text("p")
        assert start in page.locator("article pre").first.inner_text()
        assert "\\x1b[2J\\x9b\\x00\\u202e" in page.inner_text("body")
        assert shlex.split(page.locator(".command").first.inner_text())[3:] == ["--id", hostile.ID]
        assert "Response body" in page.locator("article").last.inner_text()
        assert "default-src 'none'" in page.get_attribute("meta[http-equiv]", "content")


@pytest.mark.parametrize("name", [*VERDICTS, "hostile", "many", "empty"])
def test_a_phone_needs_no_sideways_scroll_and_keeps_the_labels_legible(show, name):
    with show(name, width=360) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        labels = [box for box in boxes(page.locator("svg text")) if box["width"]]
        assert all(box["height"] >= 11 and box["left"] >= 0 and box["right"] <= 360 for box in labels)
        assert bool(labels) == (name != "empty")


def luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [one / 12.92 if one <= 0.04045 else ((one + 0.055) / 1.055) ** 2.4 for one in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


COLOURS = """() => [...document.querySelectorAll("body *")]
  .filter(one => [...one.childNodes].some(node => node.nodeType == 3 && node.data.trim()) && one.tagName != "title")
  .map(one => {
    let behind = one;
    while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const style = getComputedStyle(one);
    return [one instanceof SVGElement ? style.fill : style.color, getComputedStyle(behind).backgroundColor];
  })"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("verdict", VERDICTS)
def test_all_text_has_the_contrast_that_wcag_aa_asks(show, verdict, scheme):
    with show(verdict, scheme) as page:
        assert (luminance(page.evaluate("getComputedStyle(document.body).backgroundColor")) < 0.5) == (scheme == "dark")
        pairs = {tuple(pair) for pair in page.evaluate(COLOURS)}
    assert len(pairs) > 3
    for pair in pairs:
        dark, light = sorted(map(luminance, pair))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, pair

"""`toolsoak report`, junit.xml and summary.md."""

import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from support import cli, hostile
from support.synthetic import write_run
from toolsoak.commands.report import conclude
from toolsoak.report.pages import markdown

REPORTS = ("summary.json", "report.html", "junit.xml", "summary.md")
RUNS = {"pass": (9000, 0), "fail": (9000, 0.25), "inconclusive": (90, 0)}
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.mark.parametrize(("verdict", "code"), [("pass", 0), ("fail", 1), ("inconclusive", 3)])
def test_report_rebuilds_every_file_and_exits_with_the_verdict(tmp_path, verdict, code):
    conclude(folder := write_run(tmp_path / "run", *RUNS[verdict]))
    written = {name: (folder / name).read_bytes() for name in REPORTS}
    for name in REPORTS:
        (folder / name).unlink()
    done = cli.toolsoak("report", folder)
    assert done.code == code and f"{verdict.upper()}: {cli.summary(folder)['headline']}" in done.out
    assert {name: (folder / name).read_bytes() for name in REPORTS} == written


@pytest.mark.parametrize("events", [0, 1, 2, 40])
def test_a_run_that_crashed_at_any_point_gets_a_report(tmp_path, events):
    folder = write_run(tmp_path / "run", 900, 0)
    journal = (folder / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "journal.jsonl").write_bytes(b"".join(journal[:events]) + b'{"event": "Sta')
    assert conclude(folder)[0].verdict == "inconclusive"
    assert "The run did not finish" in (folder / "report.html").read_text()


def test_a_report_that_cannot_be_written_is_a_clear_error_but_hides_no_verdict_of_a_run(tmp_path, capsys):
    folder = write_run(tmp_path / "run", 900, 0.5)
    (folder / "report.html").mkdir()
    done = cli.toolsoak("report", folder)
    assert done.code == 2 and f"cannot write {folder / 'report.html'}" in done.err
    assert conclude(folder, strict=False)[0].verdict == "fail" and "No report: cannot write" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("verdict", "failures", "errors"),
    [
        ("pass", [], []),
        ("fail", ["verdict", "ramp-16", "ramp-33", "ramp-64", "ramp-128", "ramp-256"], []),
        ("inconclusive", [], ["verdict"]),
    ],
)
def test_junit_is_green_only_for_a_pass(tmp_path, verdict, failures, errors):
    summary, _ = conclude(folder := write_run(tmp_path / "run", *RUNS[verdict]))
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert [case.get("name") for case in root.iterfind(".//testcase[failure]")] == failures
    assert [case.get("name") for case in root.iterfind(".//testcase[error]")] == errors
    for suite in (root, root[0]):
        counts = [int(suite.get(name)) for name in ("tests", "failures", "errors")]
        assert counts == [len(root.findall(".//testcase")), len(failures), len(errors)]
    assert root.findtext(".//system-out").splitlines()[0] == summary.headline


def test_markdown_has_the_verdict_and_a_row_for_each_stage(tmp_path):
    summary, _ = conclude(folder := write_run(tmp_path / "run", *RUNS["fail"]))
    page = ElementTree.fromstring(f"<div>{MARKDOWN.render((folder / 'summary.md').read_text())}</div>")
    assert (page.findtext("h2"), page.findtext("p/strong")) == ("toolsoak: FAIL", summary.headline)
    rows = [(row[0].text, row[4].text) for row in page.find("table/tbody")]
    assert rows == [(stage.name, str(stage.corruption.events)) for stage in summary.stages]


def test_server_text_stays_text_in_xml_and_markdown(tmp_path):
    folder = hostile.write_hostile_run(tmp_path / "run")
    plan = (folder / "plan.json").read_bytes()
    note = json.dumps(hostile.TEXT).encode()
    (folder / "plan.json").write_bytes(plan.replace(b'"notes":[]', b'"notes":[' + note + b"]"))
    conclude(folder)
    root = ElementTree.parse(folder / "junit.xml").getroot()
    assert {node.tag for node in root.iter()} == {"testsuites", "testsuite", "testcase", "failure", "system-out"}
    assert hostile.TEXT.partition("\x1b")[0] + "\\x1b" in root.findtext(".//system-out")
    text = (folder / "summary.md").read_text()
    page = ElementTree.fromstring(f"<div>{MARKDOWN.render(text)}</div>")
    assert {node.tag for node in page.iter()} <= {
        "div",
        "h2",
        "p",
        "strong",
        "ul",
        "li",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }
    assert '<img id="injected"' in page.findall("p")[1].text
    assert not re.search(r"://|www\.|@\w|#\d", text), "GitHub links these even when they are escaped"


@given(st.text("\\`*_[]()|~$#!<>&;-+=.:1a \n", min_size=1, max_size=12).filter(str.strip))
@example("1. a")
@example("---")
def test_any_text_comes_out_of_markdown_as_it_went_in(text):
    for template, path in (("- {}", "ul/li"), ("| h |\n| --- |\n| {} |", "table/tbody/tr/td")):
        page = ElementTree.fromstring(f"<div>{MARKDOWN.render(template.format(markdown(text)))}</div>")
        assert page.findtext(path).replace("\u200b", "") == " ".join(text.split())


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "onset"), [(0.1, 16), (1, 1)], ids=["some corrupt", "all corrupt"])
def test_a_million_results_need_under_a_gigabyte_and_make_a_small_page(tmp_path, rate, onset):
    folder = write_run(tmp_path / "run", 1_000_000, rate, onset)
    # A child's peak memory starts at its parent's, so the one that is measured is the child of a small process.
    measure = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    done = subprocess.run([sys.executable, "-c", measure, *cli.COMMAND, "report", folder], capture_output=True)
    assert cli.summary(folder)["requests"] == 1_000_000
    assert int(done.stdout.split()[-1]) * (1 if sys.platform == "darwin" else 1024) < 10**9
    assert os.path.getsize(folder / "report.html") < 5 * 10**6

"""Which examples are shown, and what is marked in them."""

import msgspec
import pytest

from support.synthetic import damaged_exchange, write_run
from toolsoak.commands.report import conclude
from toolsoak.report.examples import example
from toolsoak_validators import Response, markers

OPEN = "<｜DSML｜tool_calls>\n"


def parsed_as(arguments, value="a.py", raw=True):
    """The model wrote a sound call with this value, and the parser delivered these arguments."""
    exchange = damaged_exchange(value, "parsed")
    call = {"id": "call_1", "type": "function", "function": {"name": "read_file", "arguments": arguments}}
    choice = {"index": 0, "message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
    exchange.raw = f"\n\n{OPEN}{exchange.raw}" if raw else None
    exchange.response = Response(200, "application/json", msgspec.json.encode({"choices": [choice]}).decode())
    return exchange


def failed():
    return msgspec.structs.replace(damaged_exchange(name="failed"), raw=None, response=Response(502, None, "Bad gate"))


@pytest.mark.parametrize(("arguments", "marked"), [('{"path": "a.py', "a.py"), ('{"path": "b.py"}', ".py")])
def test_a_parsers_damage_is_marked_beside_the_raw_text(arguments, marked):
    spots = example(parsed_as(arguments)).spots
    assert spots[0].marked and marked in spots[0].text
    assert "raw text" in [spot.label for spot in spots]


def test_a_leaked_marker_is_marked():
    marker = markers.make(markers.Origin(1, 2, 3))
    exchange = parsed_as(f'{{"path": "{marker}"}}', raw=False)
    shown = example(exchange)
    assert shown.findings[0].symptom == "foreign-text" and marker in shown.spot.text


def test_an_error_shows_its_body_and_marks_nothing():
    spot = example(failed()).spot
    assert (spot.label, spot.before, spot.marked) == ("response body", "Bad gate", False)


def test_a_huge_exchange_makes_a_small_page(tmp_path):
    conclude(folder := write_run(tmp_path / "run", 900, exchanges=[damaged_exchange("lorem <ipsum> " * 100_000)]))
    page = (folder / "report.html").read_text()
    assert "<mark>" in page and len(page) < 100_000


def test_the_first_example_bears_the_verdict_out_and_each_kind_comes_once(tmp_path):
    exchanges = [failed(), parsed_as('{"path": "a.py'), damaged_exchange(), damaged_exchange(name="again")]
    summary, examples = conclude(write_run(tmp_path / "corrupt", 900, 0.5, exchanges=exchanges))
    assert summary.boundary == "generation"
    assert [one.exchange.id for one in examples] == ["damaged", "parsed", "failed"]
    _, examples = conclude(write_run(tmp_path / "errors", 900, 0.5, fault="error", exchanges=exchanges[::-1]))
    assert examples[0].exchange.id == "failed"

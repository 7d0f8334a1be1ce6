"""`toolsoak check`, and the reader of users' files."""

import json
import subprocess
import sys

import pytest

from support import cli
from support.exchanges import RUN, SAVE, body, dsml, record
from support.needs import ROOT
from toolsoak.commands.check import IN_FULL
from toolsoak.errors import UsageError
from toolsoak.jsonfile import records

CLEAN = record(body([RUN]), due=[RUN], id="good", unknown_key=1)
HIDDEN = record(body([RUN]), raw=dsml([RUN]).replace("tool_calls", "toolcalls", 1), id=7)


def check(tmp_path, lines, *options):
    (path := tmp_path / "in.jsonl").write_bytes(
        b"".join((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines)
    )
    return cli.toolsoak("check", path, *options)


def printed(done):
    return [json.loads(line) for line in done.out.splitlines()]


def test_clean_exchanges_exit_0(tmp_path):
    done = check(tmp_path, [CLEAN, CLEAN])
    assert (done.code, done.out, done.err) == (0, "2 in all: 2 clean\n", "")


def test_json_has_one_line_for_each_exchange_in_order(tmp_path):
    odd = "a\u2028\x1b\ud800"
    done = check(tmp_path, [CLEAN, HIDDEN, CLEAN | {"id": None}, CLEAN | {"id": odd}], "--json")
    detail = "at offset 2: expected <｜DSML｜tool_calls>, got '<｜DSML｜toolcalls>'"
    found = {"symptom": "misspelt-markup", "boundary": "generation", "detail": detail}
    assert done.code == 1
    assert printed(done) == [
        {"id": "good", "outcome": "clean", "findings": []},
        {"id": 7, "outcome": "corrupt", "findings": [found]},
        {"id": None, "outcome": "clean", "findings": []},
        {"id": odd, "outcome": "clean", "findings": []},
    ]


def test_it_agrees_with_the_labels():
    path = ROOT / "tests/fixtures/exchanges/field-cases.jsonl"
    got = [
        (one["id"], one["outcome"].replace("mismatch", "corrupt"))
        for one in printed(cli.toolsoak("check", path, "--json"))
    ]
    assert got == [(case["id"], case["expect"]) for case in cli.lines(path)]


@pytest.mark.parametrize("line", [record(body([RUN], finish="length")), record(body([RUN]), due=[SAVE]), record("")])
def test_any_other_outcome_exits_1(tmp_path, line):
    assert check(tmp_path, [line]).code == 1


def test_the_view_marks_the_damaged_spot_and_stays_text(tmp_path):
    lost = record(body([RUN]), raw=dsml([RUN, SAVE]))
    done = check(tmp_path, [CLEAN, HIDDEN, record(body(content="[red]\x1b[2J<|im_end|>"), id="\x1b]0;x\x07"), lost])
    assert "7 (line 2): corrupt" in done.out
    assert "⟦<｜DSML｜toolcalls>⟧" in done.out
    assert "[red]\\x1b[2J⟦<|im_end|>⟧" in done.out
    assert "next test: Try without streaming" in done.out
    assert "\x1b" not in done.out
    assert done.out.endswith("4 in all: 3 corrupt, 1 clean\n")


def test_many_faults_of_one_kind_get_a_line_each(tmp_path):
    done = check(tmp_path, [HIDDEN] * (IN_FULL + 5))
    assert (done.out.count("⟦"), done.out.count("): corrupt")) == (IN_FULL, IN_FULL + 5)
    assert f"{IN_FULL + 5} misspelt-markup [generation]" in done.text


BAD = [
    (b"{", "not JSON"),
    (b"[]", "not an exchange"),
    (b'{"request": {"messages": [', "not JSON"),
    (b'{"id": "\xff"}', "not UTF-8"),
    (b"[" * 100_000, "nested too deeply"),
    (b"7", "not an exchange"),
    (b'{"request": {}}', 'no "response"'),
    (b'{"request": {}, "response": {"status": 200, "body": {}}}', "$.response.body"),
]


@pytest.mark.parametrize("first", range(2))
def test_bad_lines_are_named_and_the_others_judged(tmp_path, first):
    bad = BAD[first:]
    done = check(tmp_path, [line for text, _ in bad for line in (text, CLEAN)], "--json")
    assert (done.code, len(printed(done))) == (2, len(bad))
    for at, (message, (_, cause)) in enumerate(zip(done.err.splitlines(), bad, strict=True)):
        assert f"line {2 * at + 1}: " in message and cause in message


def test_a_missing_or_empty_file_is_no_pass(tmp_path):
    for done, cause in [
        (check(tmp_path, [b""]), "holds no exchange"),
        (cli.toolsoak("check", tmp_path / "none.jsonl"), "none.jsonl"),
        (cli.toolsoak("check", tmp_path), "cannot read"),
    ]:
        assert done.code == 2 and cause in done.text


def test_it_never_loads_the_load_generator(tmp_path):
    path = cli.write_lines(tmp_path / "in.jsonl", [HIDDEN])
    done = cli.toolsoak("check", path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "toolsoak_validators" in done.err and "locust" not in done.err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_file(tmp_path):
    script = (
        "import sys, pathlib; from toolsoak.commands.check import check; check([pathlib.Path(sys.argv[1])], True);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
    )

    def peak_kib(count):
        path = cli.write_lines(tmp_path / "in.jsonl", [HIDDEN] * count)
        return int(subprocess.run([sys.executable, "-c", script, path], capture_output=True, check=True).stderr)

    assert peak_kib(10_000) - peak_kib(500) < 4096  # the larger file has over 20 MiB


VALUES = [{"a": "x\u2028y 数"}, {"b": [1]}]
A, B = (json.dumps(value, ensure_ascii=False) for value in VALUES)


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}",
        f"\ufeff{A}\r\n\r\n  {B}  \r\n",
        f"{A}\r{B}\r",
        f"\ufeff{A}\n\ufeff{B}\n",
        f"[{A},{B}]",
        f"\n[\n{A},\n{B}\n]\n",
        json.dumps(VALUES, indent=2),
    ],
)
def test_the_ways_that_files_are_saved(tmp_path, text):
    (path := tmp_path / "in.jsonl").write_bytes(text.encode())
    assert [(one.value, one.problem) for one in records(path)] == [(value, None) for value in VALUES]


def test_a_broken_array_names_its_line(tmp_path):
    (path := tmp_path / "in.json").write_bytes(f"\n[\n{A},\n{{oops}},\n{B}\n]".encode())
    (one,) = records(path)
    assert "line 4, column 2" in one.problem


def test_utf16_is_refused_by_name(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(A, encoding="utf-16")
    with pytest.raises(UsageError, match="UTF-16"):
        list(records(path))

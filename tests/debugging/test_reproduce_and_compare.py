import ast
import subprocess
import sys
import zipfile

import pytest

from support import agent, cli

slow = pytest.mark.slow
QUICK = ("--workload", "quick", "--concurrency", "1,16", "--requests", 48)


def reproduce(folder, out, *args):
    return cli.toolsoak("reproduce", folder, "--metrics-port", 0, "--out", out, *args)


def run_script(path, *args):
    command = [sys.executable, path, "--requests", 64, *args]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=cli.environment(), timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    return cli.Done(done.returncode, done.stdout, done.stderr)


@pytest.fixture(scope="module")
def good(healthy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good") / "run"
    assert cli.run(healthy, folder, *QUICK, "--metadata", "quant=fp8").code == 0
    return folder


@pytest.fixture(scope="module")
def bad(tmp_path_factory):
    """A run whose server stays up, and breaks half of the calls from 8 streams."""
    folder = tmp_path_factory.mktemp("bad") / "run"
    with cli.simulate("--fault", "missing-open-wrapper,rate=0.6,from=8", "--token-interval", "0.1ms") as url:
        assert cli.run(url, folder, *QUICK, "--metadata", "quant=<b>q2</b>").code == 1
        yield folder


@pytest.fixture(scope="module")
def again(bad):
    out = bad.parent / "again"
    return reproduce(bad, out, "--budget", "5m"), out


def test_compare_blames_the_runtime_where_raw_text_degrades_in_one_run(good, bad):
    done = cli.toolsoak("compare", good, bad)
    assert done.code == 1
    for words in ("The change is at runtime", "More corrupt responses in B at concurrency 16", "none in A, 16 in B"):
        assert words in done.text
    assert "metadata quant fp8 <b>q2</b>" in done.text
    assert "things differ" not in done.text
    page = (bad / "compare.html").read_text()
    assert ("The change is at runtime" in page, "<svg" in page, "<b>q2" in page) == (True, True, False)


def test_compare_sees_no_regression_in_a_mend_or_in_the_same_run(good, bad):
    mended, same = cli.toolsoak("compare", bad, good), cli.toolsoak("compare", bad, bad)
    assert (mended.code, "B has fewer corrupt responses" in mended.text) == (0, True)
    assert (same.code, "Both runs fail" in same.text) == (0, True)


@slow
def test_compare_blames_the_parser_and_warns_of_two_differences(good, tmp_path):
    with cli.simulate("--fault", "parser-alters-value,rate=0.5") as url:
        cli.run(url, tmp_path / "b", *QUICK, "--metadata", "quant=q4", "--seed", 5)
    done = cli.toolsoak("compare", good, tmp_path / "b")
    assert (done.code, "The change is at server-parser" in done.text) == (1, True)
    assert "2 things differ (--seed, metadata quant)" in done.text


@slow
def test_latency_is_a_regression_only_when_asked(good, tmp_path):
    with cli.simulate("--token-interval", "1ms") as url:
        cli.run(url, tmp_path / "b", "--workload", "quick", "--concurrency", 1, "--requests", 32)
    plain = cli.toolsoak("compare", good, tmp_path / "b")
    assert (plain.code, "Median duration at concurrency 1" in plain.text) == (0, True)
    assert cli.toolsoak("compare", good, tmp_path / "b", "--max-slowdown", 2).code == 1


@slow
def test_too_little_to_compare_is_inconclusive(healthy, good, bad, tmp_path):
    cli.run(healthy, tmp_path / "few", "--workload", "quick", "--concurrency", 1, "--requests", 3)
    assert cli.toolsoak("compare", tmp_path / "few", good).code == 3
    done = cli.toolsoak("compare", tmp_path / "few", bad)
    assert (done.code, "Only B ran at concurrency 16" in done.text) == (3, True)


@slow
def test_reproduce_narrows_the_level_on_fresh_samples(again):
    done, out = again
    summary = cli.summary(out)
    assert (done.code, summary["boundary"], summary["load_dependent"]) == (1, "generation", True), done.text
    assert 8 <= summary["onset_concurrency"] <= 10
    assert [stage["concurrency"] for stage in summary["stages"][:2]] == [1, 16]
    assert summary["table"][1][:3:2] == ["1", "0"]
    assert {row["family"] for row in cli.rows(out) if row["concurrency"] == 1} == {"replay"}
    assert len({row["family"] for row in cli.rows(out) if row["concurrency"] == 16}) > 2


@slow
def test_the_script_needs_only_httpx_and_tells_a_faulty_server_from_a_healthy_one(again, healthy):
    path = again[1] / "reproduce.py"
    imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert {name.name for node in imports for name in node.names} - sys.stdlib_module_names == {"httpx"}
    faulty = run_script(path)
    assert (faulty.code, "concurrency 1: 0 of 20 wrong" in faulty.text) == (1, True)
    assert run_script(path, "--base-url", healthy).code == 0
    assert run_script(path, "--base-url", f"{healthy}/nowhere").code == 2
    assert run_script(path, "--api-key-env", "NOT_SET_ANYWHERE").code == 2


@slow
def test_a_bundle_of_the_reproduction_has_the_script_without_the_address(again, healthy, tmp_path):
    assert cli.toolsoak("bundle", again[1], "--out", tmp_path / "b.zip").code == 0
    with zipfile.ZipFile(tmp_path / "b.zip") as bundle:
        assert not [name for name in bundle.namelist() if b"127.0.0.1" in bundle.read(name)]
        assert "TK-" in bundle.read("issue.md").decode()
        assert run_script(bundle.extract("reproduce.py", tmp_path), "--base-url", healthy).code == 0


@slow
def test_a_mended_server_passes_with_a_bound(bad, healthy, tmp_path):
    done = reproduce(bad, tmp_path / "out", "--base-url", healthy, "--budget", "20s")
    assert (done.code, "did not come back" in done.text) == (0, True), done.text


@slow
def test_corruption_in_the_background_load_is_no_pass(tmp_path):
    requests = [agent.first_turn("a.py"), agent.first_turn("b.py", stream=True)]
    expected = [[{"name": "read_file", "arguments": {"path": path, "lines": 3}}] for path in ("a.py", "b.py")]
    lines = [{"request": request, "expected_calls": due} for request, due in zip(requests, expected, strict=True)]
    options = ("--workload", cli.write_lines(tmp_path / "w.jsonl", lines), "--concurrency", "1,4", "--requests", 8)
    with cli.simulate("--fault", "parser-alters-value") as url:
        cli.run(url, tmp_path / "run", *options)
    whole = next(line["id"] for line in cli.evidence(tmp_path / "run") if not line["request"]["stream"])
    with cli.simulate("--fault", "parser-alters-value,only=streamed") as url:
        done = reproduce(tmp_path / "run", tmp_path / "out", "--base-url", url, "--id", whole, "--budget", "4s")
    assert (done.code, "but other requests did" in done.text) == (1, True), done.text


@slow
def test_reproduce_and_its_script_see_a_parser_fault_in_a_request_with_no_stated_answer(tmp_path):
    workload = cli.write_lines(tmp_path / "w.jsonl", [agent.first_turn('"""\\ __DATA__ 中.py')])
    with cli.simulate("--fault", "parser-alters-value") as url:
        cli.run(url, tmp_path / "run", "--workload", workload, "--concurrency", "1,2", "--requests", 5)
        done = reproduce(tmp_path / "run", tmp_path / "out", "--budget", "4s")
        assert (done.code, "needs no load" in done.text) == (1, True), done.text
        script = run_script(tmp_path / "out" / "reproduce.py")
    assert (script.code, "the model wrote" in script.text) == (1, True)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("reproduce {good}", "no failing exchange to send again"),
        ("reproduce {bad} --id nothing", "no failing exchange with the id nothing"),
        ("compare {good} {empty}", "is not a run folder"),
        ("compare {good} {bad} --out {good}/summary.json", "must end in .html"),
        ("compare {good} {bad} --out {empty}/no/page.html", "cannot write"),
        ("bundle {empty}", "is not a run folder"),
        ("bundle {bad} --out {empty}/b.tar", "must end in .zip"),
        ("bundle {bad} --out {empty}/no/b.zip", "cannot write"),
        ("diagnose --base-url {url} --request {empty}/none.json", "is not a file"),
        ("diagnose --base-url {url} --candidate-url ftp://x", "must look like"),
        ("proxy --base-url {url} --port 0 --out {good}", "never overwritten"),
        ("proxy --base-url {url} --port {port} --out {empty}/out", "cannot listen"),
    ],
)
@slow
def test_bad_input_is_named(good, bad, healthy, tmp_path, command, words):
    values = {"good": good, "bad": bad, "empty": tmp_path, "url": healthy, "port": healthy.rpartition(":")[2]}
    done = cli.toolsoak(*(word.format(**values) for word in command.split()))
    assert (done.code, words in done.text) == (2, True), done.text
    assert not list(tmp_path.iterdir())

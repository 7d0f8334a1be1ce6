import json
import re
import zipfile

import msgspec
import pytest

from support import agent, cli, exchanges
from support.exchanges import EOS, body, dsml, record, tool
from support.gateway import gateway, refusal
from toolsoak.bundle.places import Places
from toolsoak.bundle.redaction import redact, symptoms
from toolsoak.plan import Plan, Server, Settings
from toolsoak.simulator import tokens
from toolsoak_validators import Exchange

SECRETS = ["hunter2pass", "机密项目代号", "4111111111111111", "Quetzalcoatl", "ПарольМой"]
PRIVATE = " ".join(SECRETS)
CALL = ("Quetzalcoatl", {"hunter2pass": PRIVATE, "card": 4111111111111111})


def leaks(text):
    """The secrets in a text: as they are, escaped, or in pieces that are only whole once its streams are joined."""
    text = re.sub(r"\\+u([0-9a-f]{4})", lambda match: chr(int(match[1], 16)), text)
    joined = "".join(re.findall(r'(?:content|reasoning|arguments)\\*": \\*"(.*?)\\*"', text))
    return [secret for secret in SECRETS if secret[:6] in text or secret in joined]


def planted(text, **options):
    """An exchange with the secrets in every part that can hold text."""
    declared = tool(CALL[0], ["hunter2pass"], hunter2pass="string", card="integer")
    declared["function"]["description"] = declared["function"]["parameters"]["title"] = PRIVATE
    earlier = json.loads(body([CALL], PRIVATE, PRIVATE, step=0))["choices"][0]["message"]
    earlier["tool_calls"][0]["id"] = "hunter2pass"
    picture = {"type": "image_url", "image_url": {"url": "https://hunter2pass.example/a.png"}}
    messages = [
        {"role": "system", "content": PRIVATE, "name": "Quetzalcoatl"},
        {"role": "user", "content": [{"type": "text", "text": PRIVATE}, picture]},
        earlier,
        {"role": "tool", "tool_call_id": "hunter2pass", "content": PRIVATE},
    ]
    request = {
        "model": "/home/Quetzalcoatl/DeepSeek-V4",
        "messages": messages,
        "tools": [declared],
        "user": PRIVATE,
        "stop": [PRIVATE],
        "metadata": {PRIVATE: PRIVATE},
        "chat_template_kwargs": {"hunter2pass_thinking": True, "note": PRIVATE},
    }
    return record(text, request=request, context={"replica": PRIVATE}, ending_detail=PRIVATE, **options)


ORPHAN = dsml([CALL]).replace("<｜DSML｜tool_calls>\n", "")
ALTERED = (CALL[0], CALL[1] | {"hunter2pass": PRIVATE[:-1]})
DAMAGED = {
    "leaked markup": lambda step: planted(body([], ORPHAN, step=step), due=[CALL], raw=ORPHAN + EOS),
    "altered value": lambda step: planted(body([ALTERED], step=step), due=[CALL], raw=dsml([CALL]) + EOS),
    "broken JSON": lambda step: planted(body([(CALL[0], json.dumps(CALL[1])[:-1])], PRIVATE, PRIVATE, step=step)),
    "loop": lambda step: planted(body([], "Quetzalcoatl again " * 80, step=step)),
    "wrong type": lambda step: planted(body([(CALL[0], CALL[1] | {"card": PRIVATE})], step=step)),
    "cut": lambda step: planted(body([CALL], PRIVATE, step=step or 40)[:-300]),
    "no event": lambda step: planted(f": {PRIVATE}\n\ndata: {PRIVATE}\n\n" + body([CALL], step=step or 40)),
    "error event": lambda _: planted(exchanges.sse({"error": {"message": PRIVATE, "code": 4111111111111111}})),
    "HTTP error": lambda _: planted(json.dumps({"error": PRIVATE}), response={"status": 500}),
    "history": lambda step: planted(
        body([], "Done.", step=step), returned=json.loads(body([ALTERED], step=0))["choices"][0]["message"]
    ),
}


@pytest.mark.parametrize("step", [0, 1, 3])
@pytest.mark.parametrize("name", DAMAGED)
def test_redaction_removes_the_text_and_keeps_the_symptoms(name, step):
    line = DAMAGED[name](step)
    original = msgspec.convert(line, Exchange)
    redacted, _ = redact(original)
    assert leaks(json.dumps(line)) == SECRETS
    assert leaks(msgspec.json.encode(redacted).decode()) == []
    assert symptoms(original)[1]
    assert symptoms(redacted) == symptoms(original)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("--api-key SECRET --tp 8", "--api-key [removed] --tp 8"),
        ("HF_TOKEN=SECRET --max-num-batched-tokens 16", "HF_TOKEN=[removed] --max-num-batched-tokens 16"),
        ('{"Authorization": "Bearer SECRET"}', '{"Authorization": "[removed]"}'),
        ("Incorrect: sk-abc***********xyz", "Incorrect: [removed]"),
        ("serve /data/team/model --host node7", "serve [removed] --host [removed]"),
        ("gpubox, 10.1.2.3:80, fd00:1::2:3, api.firm.de", "[removed], [removed], [removed], [removed]"),
        ("vLLM 0.36.0 --tokenizer-mode deepseek_v4 deepseek-ai/DeepSeek-V4", None),
    ],
)
def test_keys_hosts_and_paths_leave_text_that_stays_readable(text, kept):
    plan = Plan(
        nonce=0, started_at=0, settings=Settings(), servers=[Server(api="http://gpubox/v1", model="m")], cases=[]
    )
    assert Places(plan).remove(text) == (kept or text)


def bundled(folder, *args):
    """All of a bundle's text, its exchanges, and what `check` says of those."""
    done = cli.toolsoak("bundle", folder, *args)
    assert (done.code, "Left out" in done.text) == (0, False), done.text
    with zipfile.ZipFile(folder / "bundle.zip") as archive:
        text = "".join(archive.read(name).decode() for name in archive.namelist())
        path = archive.extract("exchanges.jsonl", folder.parent)
    checked = [json.loads(line) for line in cli.toolsoak("check", path, "--json").out.splitlines()]
    return text + (folder / "bundle.md").read_text(), cli.lines(path), checked


def assert_same_symptoms(checked, folder):
    recorded = {line["id"]: line["context"]["findings"] for line in cli.evidence(folder)}
    assert checked
    for line in checked:
        assert {one["symptom"] for one in line["findings"]} == {one["symptom"] for one in recorded[line["id"]]}


@pytest.fixture(scope="module")
def private_run(tmp_path_factory):
    """A user's request with a marker copied from a built-in case, and the answers' token ids."""
    folder = tmp_path_factory.mktemp("Quetzalcoatl") / "run"
    line = {"id": "hunter2pass", "request": agent.first_turn(PRIVATE, stream=True), "marker": "TK-X6FKEVE9QF2VTM4W"}
    options = ["--workload", cli.write_lines(folder.parent / "hunter2pass.jsonl", [line]), "--concurrency", 1]
    options += ["--requests", 3, "--api-key-env", "KEY", "--metadata", "hub_token=hunter2pass"]
    with cli.simulate("--fault", "missing-open-wrapper") as url:
        assert cli.run(url, folder, *options, env={"KEY": "sk-the-key-of-the-run"}).code == 1
    return folder


def test_a_users_run_is_redacted_in_text_in_chunks_and_in_token_ids(private_run):
    flags = "runtime_flags=--served /srv/Quetzalcoatl/m --tp 8"
    text, lines, checked = bundled(private_run, "--metadata", flags, "--metadata", "quant=fp8")
    assert leaks(text) == []
    ids = ",".join(map(str, tokens.encode("Quetzalcoatl")[1:-1]))
    assert ids in cli.evidence(private_run)[0]["response"]["body"]
    assert not re.search(r"token_ids\\*\": ?\[|127\.0\.0\.1|sk-the-key", text)
    assert_same_symptoms(checked, private_run)
    assert '<｜DSML｜invoke name="' in lines[0]["raw"]
    assert "characters removed]" in lines[0]["request"]["messages"][0]["content"]
    for row in ("| Quant | fp8 | user |", "| Quant hash | missing", "| Runtime version | simulator", "--tp 8"):
        assert row in text


def test_no_redact_keeps_the_text(private_run, tmp_path):
    assert cli.toolsoak("bundle", private_run, "--no-redact", "--out", tmp_path / "b.zip").code == 0
    assert leaks((tmp_path / "b.md").read_text()) == SECRETS
    assert "already exists" in cli.toolsoak("bundle", private_run, "--out", tmp_path / "b.zip").text


def test_built_in_cases_stay_whole_without_what_the_user_added(tmp_path):
    cached = f"/home/Quetzalcoatl/hub/models--deepseek-ai--DeepSeek-V4-Flash/snapshots/{'a1' * 20}"
    options = ("--workload", "quick", "--concurrency", 1, "--requests", 6, "--extra-body", '{"tenant": "hunter2pass"}')
    with cli.simulate("--fault", "misspelt-markup", "--model", cached) as url:
        cli.run(url, tmp_path / "run", *options)
    text, lines, checked = bundled(tmp_path / "run")
    originals = {line["id"]: line for line in cli.evidence(tmp_path / "run")}
    for line in lines:
        assert line["raw"] == originals[line["id"]]["raw"]
        assert line["request"]["messages"] == originals[line["id"]]["request"]["messages"]
    assert leaks(text) == []
    assert "missing: the server sent no prompt" not in text
    assert f"| deepseek-ai/DeepSeek-V4-Flash | server |\n| Model revision | {'a1' * 20} | server |" in text
    assert_same_symptoms(checked, tmp_path / "run")


@pytest.mark.slow
def test_a_users_text_in_the_answer_to_a_built_in_case_is_redacted(healthy, tmp_path):
    def crossed(path, sent):
        if path.endswith("/completions") and "TK-" in str(sent) and len(chats) > 25:
            return 200, json.loads(body([("read_file", {"path": PRIVATE})], step=0))
        return None

    workload = cli.write_lines(tmp_path / "w.jsonl", [agent.first_turn(PRIVATE)])
    with gateway(healthy, crossed) as (url, chats):
        cli.run(
            url, tmp_path / "run", "--workload", "quick", "--workload", workload, "--concurrency", 1, "--requests", 30
        )
    text, lines, _ = bundled(tmp_path / "run")
    assert (leaks(text), bool(lines)) == ([], True)


@pytest.mark.slow
def test_a_servers_error_for_a_built_in_case_loses_its_hosts_and_paths(healthy, tmp_path):
    def failing(*_):
        return len(chats) > 20 and refusal("hunter2pass.corp:9000 failed in /srv/Quetzalcoatl/run.py", 500)

    with gateway(healthy, failing) as (url, chats):
        cli.run(url, tmp_path / "run", "--workload", "quick", "--concurrency", 1, "--requests", 20)
    text, _, _ = bundled(tmp_path / "run")
    assert (leaks(text), "[removed] failed in [removed]" in text) == ([], True)


def test_a_proxy_trace_goes_from_the_call_to_the_next_request(tmp_path):
    def drops_reasoning(message):
        return [message | {"reasoning": None}, agent.result_of(message) | {"content": PRIVATE}]

    with cli.simulate() as url, agent.proxy(url, tmp_path / "out") as proxy:
        proxy.two_turns(drops_reasoning, PRIVATE)
        proxy.stop()
    text, _, checked = bundled(tmp_path / "out")
    assert leaks(text) == []
    assert_same_symptoms(checked, tmp_path / "out")
    steps = ["Rendered prompt", "Raw completion", "API message", "The client's view", "Call ids and results"]
    assert all(f"== {step} ==" in text for step in steps)
    assert re.search(r'== Next request ==\n\[\n \{\n  "role": "assistant"', text)
    assert "no result" not in text

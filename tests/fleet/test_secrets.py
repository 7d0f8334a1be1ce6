"""Keys, header values and the secrets of a URL reach the server and nothing else."""

import base64
import html
import json
from urllib.parse import quote, quote_plus

import pytest

from support import cli
from support.fleet import Processes, hold_exactly
from support.ledger_server import MODEL, LedgerServer
from toolsoak.errors import UsageError
from toolsoak.plan import Settings
from toolsoak.store import evidence
from toolsoak.target.access import Access, proxy_for, resolve
from toolsoak_validators import Exchange, Response, judge_exchange

KEY, HEADER, QUERY, PASSWORD = "sk-Zebra/91+kq", 'Walrus"77&<x>', "Quokka 5/z", "P@ngolin:3"
TELLTALES = ("zebra", "walrus", "quokka", "ngolin", base64.b64encode(f"me:{PASSWORD}".encode()).decode().lower())
SHORT = ("--workload", "quick", "--concurrency", 2, "--requests", 30)
ECHOES = ("echo", "echo-event", "echo-tokens", "redirect", None)


def assert_no_secret(out, *texts):
    files = [path for path in out.rglob("*") if path.is_file() and path.suffix != ".parquet"]
    everything = {path.name: path.read_text() for path in files} | {"rows": str(cli.rows(out)), "output": str(texts)}
    assert {(name, word) for name, text in everything.items() for word in TELLTALES if word in text.lower()} == set()


def echoing(**options):
    server = LedgerServer(lambda entry: entry.stage == 2 and ECHOES[entry.index % len(ECHOES)], **options)
    server.redirect_to, server.response_headers = server.url, lambda entry: {"x-pod": entry.headers["x-tenant"]}
    return server


@pytest.mark.parametrize("credentials", ["key", pytest.param("url", marks=pytest.mark.slow)])
def test_an_echoing_server_gets_no_secret_into_the_results(tmp_path, credentials):
    with echoing() as server:
        url = server.url if credentials == "key" else server.url.replace("//", f"//me:{quote(PASSWORD, safe='')}@")
        options = ("--header", f"X-Tenant: {HEADER}", "--replica-header", "x-pod")
        options += ("--api-key-env", "KEY") if credentials == "key" else ()
        done = cli.run(f"{url}/v1?sig={quote_plus(QUERY)}", tmp_path, *SHORT, *options, env={"KEY": KEY})
    hold_exactly(tmp_path, server)
    sent = f"Bearer {KEY}" if credentials == "key" else f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}"
    received = {(entry.headers["authorization"], entry.headers["x-tenant"], entry.query) for entry in server.entries}
    assert received == {(sent, HEADER, f"sig={quote_plus(QUERY)}")}
    assert {line["response"]["status"] for line in cli.evidence(tmp_path)} == {200, 307, 500}
    assert_no_secret(tmp_path, done.text, cli.toolsoak("report", tmp_path).text)


@pytest.mark.slow
def test_a_remote_worker_is_sent_no_secret_and_leaks_none(tmp_path):
    port, query = cli.free_port(), f"sig={quote_plus(QUERY)}"
    with echoing() as server, Processes() as processes:
        options = ("--header", f"X-Tenant={HEADER}", "--expect-workers", 1, "--master-port", port)
        master = processes.master(f"{server.url}?{query}", tmp_path, *SHORT[2:], *options)
        bare = processes.worker(port)
        assert bare.wait() == 2
        assert "the run sends the header x-tenant" in bare.text
        worker = processes.worker(port, env={"TOOLSOAK_HEADERS": f"X-Tenant={HEADER}\n", "TOOLSOAK_QUERY": query})
        assert (worker.wait(), master.wait()) == (0, 1)
        assert_no_secret(tmp_path, master.text, worker.text)
    assert {(entry.headers["x-tenant"], entry.query) for entry in server.load} == {(HEADER, query)}


def test_a_refusal_in_preflight_shows_no_secret(tmp_path):
    with LedgerServer(key="another") as server:
        options = ("--api-key-env", "KEY", "--header", f"a={HEADER}")
        done = cli.run(f"{server.url}?sig={quote(QUERY)}", tmp_path, *options, env={"KEY": KEY})
    assert done.code == 2
    assert "[redacted]" in done.text
    assert_no_secret(tmp_path, done.text)


@pytest.mark.slow
def test_no_key_is_sent_unasked_and_a_header_may_name_the_model(tmp_path):
    with LedgerServer() as server:
        done = cli.run(server.url, tmp_path, *SHORT, "--header", f"x-model={MODEL}", env={"OPENAI_API_KEY": KEY})
    assert done.code == 0, done.text
    assert not any("authorization" in headers for _, headers in server.seen)


@pytest.mark.parametrize(
    "spell",
    [
        str,
        repr,
        json.dumps,
        lambda text: json.dumps(json.dumps(text)),
        lambda text: json.dumps(text).replace("/", "\\/").replace("&", "\\u0026").replace("<", "\\u003C"),
        html.escape,
        quote,
        quote_plus,
        lambda text: quote(quote(text, safe="")),
    ],
)
@pytest.mark.parametrize("secret", [KEY, HEADER, QUERY, "back\\slash'd"])
def test_every_escaped_form_is_removed(secret, spell):
    for access in (Access({"authorization": f"Bearer {secret}"}), Access({}, f"a=1&sig={quote_plus(secret)}")):
        assert access.scrub(f"got {spell(secret)}.").strip("got .\"'\\") == "[redacted]"


def test_a_query_without_a_name_is_a_secret():
    assert Access({}, "Quokka55").scrub("/v1?Quokka55") == "/v1?[redacted]"


def test_a_short_header_value_does_not_damage_a_saved_stream():
    body = b'data: {"choices":[{"index":0,"delta":{"content":"Hi"},"finish_reason":null}]}\n\n'
    exchange = Exchange(request={"stream": True}, response=Response(200, "text/event-stream", body.decode()))
    saved = json.loads(evidence.line(exchange, body, judge_exchange(exchange), Access({"x-user": "null"}), {}))
    assert saved["response"]["body"] == body.decode()


@pytest.mark.parametrize("url", ["http://me:Zebra/1@host", "http://a..b", "ftp://me:Zebra@host", "http://host:Zebra"])
def test_a_malformed_url_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="must look like") as raised:
        resolve(Settings(base_urls=[url]), [])
    assert "Zebra" not in str(raised.value)


@pytest.mark.parametrize("proxy", ["socks5://me:Zebra@host", "http://host:Zebra", "http://[host"])
def test_a_malformed_proxy_is_refused_without_being_shown(monkeypatch, proxy):
    monkeypatch.setattr("os.environ", {"http_proxy": proxy})
    with pytest.raises(UsageError, match=r"^HTTP_PROXY must be an http:// proxy, like http://proxy:3128$"):
        proxy_for("http://server.test")

"""Puts the issue text, the exchanges and their traces into a zip."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from toolsoak.errors import UsageError
from toolsoak.jsonfile import records
from toolsoak.plan import Plan
from toolsoak.proxy.recorder import RECORDING
from toolsoak.report import tables
from toolsoak.report.files import examples_of
from toolsoak.report.pages import render
from toolsoak.target.prompts import load_prompts
from toolsoak.verdict.assess import Assessment
from toolsoak_validators import Exchange, judge_exchange
from toolsoak_validators.history import calls_of, last_turn

from .origin import Origins
from .places import REMOVED, Places, model_name, names_a_secret
from .redaction import Redactor, keep_whole, redact
from .script import public_script

MISSING = "missing"
#: What a maintainer needs, by its --metadata key.
ENVIRONMENT = {
    "model_repository": "Model repository",
    "model_revision": "Model revision",
    "quant": "Quant",
    "quant_hash": "Quant hash",
    "encoding_revision": "Encoding revision",
    "tokenizer_revision": "Tokenizer revision",
    "runtime_version": "Runtime version",
    "runtime_flags": "Runtime flags",
}
_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
_IN_ISSUE = 1500  # characters of each step; GitHub takes 65,536 in all
_TRACES_IN_ISSUE = 4
_LAST = {"tools": 1, "messages": 2}  # a shortened request keeps its settings and its last message


def _environment(plan: Plan, metadata: dict[str, str], whole: bool) -> Iterator[list[str]]:
    server, places = plan.servers[0], Places(plan)
    found = dict(server.details)
    repository = found.pop("model_repository", server.model)
    cached = _HUB_CACHE.search(repository)
    if cached:
        repository = f"{cached[1]}/{cached[2]}"
    is_name = repository == model_name(repository)
    discovered = {
        "model_repository": repository if whole or is_name else None,  # a local folder tells a maintainer nothing
        "model_revision": cached[3] if cached else None,
        "runtime_version": server.version,
        "runtime_flags": " ".join(f"{key}={value}" for key, value in found.items()),
    }
    given = plan.settings.metadata | metadata
    yield ["what", "value", "source"]
    for key, label in (ENVIRONMENT | {key: key for key in given if key not in ENVIRONMENT}).items():
        values = [
            (value, source) for value, source in ((discovered.get(key), "server"), (given.get(key), "user")) if value
        ]
        for value, source in values or [(f"{MISSING}: give --metadata {key}=…", "")]:
            value = REMOVED if names_a_secret(key) else places.remove(value, keys_only=whole)
            yield [label, value, source]


def _next_requests(folder: Path, ids: set[str]) -> dict[str, dict[str, Any]]:
    """The requests that the proxy saw go on from these exchanges."""
    if not (folder / RECORDING).is_file():
        return {}
    lines = (record.value for record in records(folder / RECORDING) if isinstance(record.value, dict))
    return {before: line["request"] for line in lines if (before := line.get("context", {}).get("previous")) in ids}


def _redacted_request(redactor: Redactor, request: dict[str, Any]) -> dict[str, Any] | None:
    try:
        return redactor.request(request)
    except (ValueError, TypeError, AttributeError):  # it is not of the API's shape
        return None


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, indent=1)


def _steps(exchange: Exchange, prompt: str | None, following: dict[str, Any] | None) -> list[tuple[str, str]]:
    assert exchange.response is not None
    message = judge_exchange(exchange).message
    view = [{"name": call.name, "arguments": call.arguments or call.text} for call in message.calls]
    # A history fault shows in this request, which is itself the next one after the turn that was returned.
    later = following or (exchange.request if exchange.returned else None)
    messages, at = last_turn(later or {})
    results = {
        str(one.get("tool_call_id")): one.get("content") for one in messages[at + 1 :] if one.get("role") == "tool"
    }
    made = calls_of((exchange.returned if not following else None) or message.as_returned())
    return [
        ("Request", _json(dict(sorted(exchange.request.items(), key=lambda pair: _LAST.get(pair[0], 0))))),
        ("Rendered prompt", prompt or f"{MISSING}: the server sent no prompt token ids that could be decoded"),
        ("Raw completion", f"{MISSING}: raw text was not captured" if exchange.raw is None else exchange.raw),
        ("API message", _json(message.as_returned()) if message.finish_reason else exchange.response.body),
        ("The client's view", _json({"finish_reason": message.finish_reason, "calls": view})),
        *(
            [("Expected calls", _json(msgspec.to_builtins(due)))]
            if (due := exchange.expected_calls) is not None
            else []
        ),
        *([("The turn before, as returned", _json(exchange.returned))] if exchange.returned else []),
        ("Call ids and results", _json({call_id: results.get(call_id, "no result") for call_id, _, _ in made})),
        ("Next request", _json(messages[max(at, 0) :]) if later else "none was recorded"),
    ]


def _shortened(text: str) -> str:
    half = _IN_ISSUE // 2
    return (
        text if len(text) <= _IN_ISSUE else f"{text[:half]}\n[… {len(text) - _IN_ISSUE:,} characters …]\n{text[-half:]}"
    )


def build(assessment: Assessment, out: Path, metadata: dict[str, str], whole: bool) -> tuple[Path, int, int]:
    """Writes the zip and, beside it, the issue text. Returns that text's path, and the examples kept and left out."""
    run, summary = assessment.run, assessment.summary
    originals = [example.exchange for example in examples_of(assessment)]
    prompts, following = load_prompts(run.path), _next_requests(run.path, {str(one.id) for one in originals})
    members: dict[str, str] = {}
    places, origins = Places(run.plan), Origins(run.plan)
    lines, traces = [], []
    for original in originals:
        redacted: tuple[Exchange, Redactor | None] | None = (original, None)
        if not whole:
            redacted = (keep_whole(original, places), None) if origins.is_public(original) else redact(original)
        if redacted is None:
            continue
        (exchange, redactor), name = redacted, str(original.id)
        prompt, after = prompts.get(name), following.get(name)
        if redactor:
            prompt, after = prompt and redactor.prompt(prompt), after and _redacted_request(redactor, after)
        judgement, steps = judge_exchange(exchange), _steps(exchange, prompt, after)
        title = f"{judgement.outcome} in {original.context['stage']} ({name})"
        findings = [f"{one.symptom} at {one.boundary}: {one.detail}" for one in judgement.findings]
        lines.append(msgspec.json.encode(exchange).decode() + "\n")
        members[f"traces/{len(lines):02d}.txt"] = "\n\n".join(
            [title, *findings, *(f"== {k} ==\n{v}" for k, v in steps)]
        )
        traces.append((title, findings, [(label, _shortened(text)) for label, text in steps]))
    if script := public_script(run):
        members["reproduce.py"] = script
    issue = render(
        "issue.md",
        headline=places.remove(summary.headline, keys_only=whole),
        script="reproduce.py" in members,
        whole=whole,
        environment=list(_environment(run.plan, metadata, whole)),
        rates=summary.table or tables.outcomes(summary),
        symptoms=tables.symptoms(summary),
        traces=traces[:_TRACES_IN_ISSUE],
        left_out=len(originals) - len(lines),
    )
    members |= {
        "issue.md": issue,
        "exchanges.jsonl": "".join(lines),
        "stages.json": _json(msgspec.to_builtins(summary.stages)),
    }
    text_path = out.with_suffix(".md")
    try:
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in members.items():
                archive.writestr(name, text.encode(errors="replace"))
        text_path.write_text(issue, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}") from None
    return text_path, len(lines), len(originals) - len(lines)

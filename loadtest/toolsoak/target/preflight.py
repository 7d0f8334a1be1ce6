"""Finds out, in at most 20 chat requests, whether and how the endpoint can be tested."""

import re
import secrets
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolsoak.errors import UsageError
from toolsoak.plan import Case, Plan, Server, Settings
from toolsoak.text import count, duration
from toolsoak.workload.presets import ASSUMED_CONTEXT
from toolsoak.workload.requests import Earlier, RequestBuilder
from toolsoak_validators import Exchange, Judgement, Outcome, scan
from toolsoak_validators.marks import DSML, THINK_END
from toolsoak_validators.request import Ask
from toolsoak_validators.symptoms import quote

from .access import Access
from .client import Answer, Client
from .discovery import count_tokens, discover, refusal
from .tokenizer import Decode

MAX_REQUESTS = 20
_TOOLS_OFF = re.compile(r"enable-auto-tool-choice|tool-call-parser|--jinja|not support.{0,20}tool", re.IGNORECASE)
_TOOLS_FIX = "Start vLLM with --enable-auto-tool-choice --tool-call-parser deepseek_v4."


class Probe(NamedTuple):
    exchange: Exchange
    judgement: Judgement
    raw: str | None
    text: str  # what the server said, if it refused
    has_ids: bool

    @property
    def refused(self) -> bool:
        return self.judgement.status in (400, 404, 405, 413, 415, 422, 501)

    @property
    def timed_out(self) -> bool:
        return any(one.symptom == "timeout" for one in self.judgement.findings)

    @property
    def reason(self) -> str:
        found = self.judgement.findings
        return f"HTTP {self.judgement.status}: {quote(self.text, 240)}" if self.text or not found else found[0].symptom


def preflight(
    settings: Settings, access: Access, cases: Callable[[int | None], list[Case]], decode: Decode | None = None
) -> Plan:
    """A plan without stages. `cases` makes the workload for a context length."""
    plan = Plan(nonce=secrets.randbits(32), started_at=time.time(), settings=settings, servers=[], cases=[])
    for url in settings.base_urls:
        with closing(Client(url, access)) as client:
            plan.servers.append(discover(client, url, settings))
    plan.cases = cases(min((s.context_length for s in plan.servers if s.context_length), default=None))
    for server in plan.servers:
        with closing(Client(server.api, access)) as client:
            checks = _Checks(plan, server, client, decode)
            checks.lengths()
            checks.tool_calling()
            checks.variants()
    if not plan.servers[0].context_length and any(c.context_tokens and not c.recorded for c in plan.cases):
        plan.notes.append(f"The server does not give its context length, so cases were sized for {ASSUMED_CONTEXT:,}.")
    return plan


class _Checks:
    def __init__(self, plan: Plan, server: Server, client: Client, decode: Decode | None) -> None:
        self._plan, self._server, self._client, self._decode = plan, server, client, decode
        self._settings = plan.settings
        self._sent = 0
        self._simple = Case(id="preflight", family="simple", output_tokens=70)

    def lengths(self) -> None:
        """Names the user's cases that do not fit the model."""
        limit = self._server.context_length
        long = {at: n for at, case in enumerate(self._plan.cases) if limit and (n := self._needs(case, limit)) > limit}
        if not long:
            return
        named = ", ".join(f"{self._plan.cases[at].id} ({n:,} tokens)" for at, n in list(long.items())[:10])
        problem = f"too long for the model's {limit:,} tokens, with max_tokens: {named}{'…' * (len(long) > 10)}"
        if not self._settings.skip_long or len(long) == len(self._plan.cases):
            raise UsageError(f"{count(len(long), 'case')} {problem}. Shorten them, or leave them out with --skip-long.")
        self._plan.cases = [case for at, case in enumerate(self._plan.cases) if at not in long]
        self._plan.notes.append(f"Left out {count(len(long), 'case')} {problem}.")

    def _needs(self, case: Case, limit: int) -> int:
        if case.recorded is None:
            return 0
        body, cap = case.recorded.request, Ask(case.recorded).max_tokens or 0
        if 4 * case.context_tokens + cap + 500 <= limit:  # it fits even at one token for each byte
            return 0
        parts: dict[str, Any] = {key: body[key] for key in ("messages", "tools") if key in body}
        return cap + (count_tokens(self._client, self._server, parts) or case.context_tokens * 2 // 3)

    def tool_calling(self) -> None:
        """Gets one plain request through, giving up the optional fields that the server refuses."""
        server, cases = self._server, self._plan.cases
        own = min(cases, key=lambda case: (case.context_tokens // 1000, not case.stream))
        case = own if all(case.recorded for case in cases) else self._simple
        server.raw = ("tokenizer" if self._decode else "detokenize") if self._settings.raw else "off"
        server.raw_note = "" if self._settings.raw else "switched off with --no-raw"
        probe = self._ask(case)
        if probe.refused:
            self._check_refusal(probe)
            case, probe = self._without_fields(case, probe)
        if probe.judgement.outcome is Outcome.ERROR:
            # A server whose streams alone break is one to test, not an unusable one.
            whole = replace(case, stream=False)
            if not case.stream or probe.timed_out or (other := self._ask(whole)).judgement.outcome is Outcome.ERROR:
                raise self._unusable(probe)
            case, probe = whole, other
        probes = [probe]
        while len(probes) < 3 and not (probes[-1].judgement.outcome is Outcome.CLEAN and self._raw_is_known(probes)):
            probes.append(self._ask(case))
        if all(map(_hands_over_block, probes)):
            raise UsageError(f"tool calling is off at {server.api}: sound DSML comes back as content. {_TOOLS_FIX}")
        self._settle_raw(probes)

    def _without_fields(self, case: Case, first: Probe) -> tuple[Case, Probe]:
        server = self._server
        fields = ("return_token_ids", "chat_template_kwargs", "stream_options")
        ours = [name for name in fields if name in first.exchange.request and not (case.recorded and name == fields[1])]
        probe = first
        while ours and probe.refused:
            field = next((name for name in ours if name in probe.text), ours[0])
            ours.remove(field)
            server.refused_fields.append(field)
            if field == "return_token_ids":
                server.raw, server.raw_note = "off", "the server refuses return_token_ids"
            elif field == "chat_template_kwargs":
                case = self._simple = replace(case, thinking=None)
            probe = self._ask(case)
        if probe.refused:
            raise self._unusable(probe)
        if "chat_template_kwargs" in server.refused_fields:
            self._change("the thinking switch", first.reason, lambda _: True, thinking=None)
        if "stream_options" in server.refused_fields:
            self._plan.notes.append("The server refuses stream_options, so token counts may be missing.")
        return case, probe

    def _check_refusal(self, probe: Probe) -> None:
        if _TOOLS_OFF.search(probe.text):
            raise UsageError(f"tool calling is off at {self._server.api} ({probe.reason}). {_TOOLS_FIX}")
        if probe.judgement.status == 404:
            raise UsageError(f"{self._server.api} answers {probe.reason}. Check --base-url and --model.")

    def _unusable(self, probe: Probe) -> UsageError:
        if probe.timed_out:
            return UsageError(
                f"{self._server.api} sent no answer for {duration(self._settings.timeout)}. "
                "Check the server, or raise --timeout."
            )
        return UsageError(
            f"a single request to {self._server.api} fails ({probe.reason}). Check the request and the server's log."
        )

    def _raw_is_known(self, probes: list[Probe]) -> bool:
        return probes[-1].raw is None or len(probes) > 1  # the dialect is not taken from one response

    def _settle_raw(self, probes: list[Probe]) -> None:
        server = self._server
        if server.raw == "off":
            return
        raws = [probe.raw for probe in probes if probe.raw is not None]
        called = [call.name for probe in probes for call in probe.judgement.message.calls]
        if not raws:
            has_ids = any(probe.has_ids for probe in probes)
            note = "the server has no /detokenize; give --tokenizer" if has_ids else "the server sends no token ids"
            server.raw, server.raw_note = "off", note
        elif called and not any(DSML in raw for raw in raws):
            if self._decode and not any(name in raw for name in called for raw in raws):
                raise UsageError(f"--tokenizer does not fit this model: its tokens decode to {quote(raws[0])}")
            if not any(probe.judgement.raw_checked for probe in probes):
                server.raw, server.raw_note = "off", "the model does not write DSML"
        dialects = {p.judgement.dialect for p in probes if p.judgement.outcome is Outcome.CLEAN} - {None}
        if len(dialects) == 1:
            server.dialect = dialects.pop()  # type: ignore[assignment]

    def variants(self) -> None:
        """Tries each variant of the built-in cases once, and drops those that the server refuses."""
        forced = ("required", "named")
        self._try("non-streamed requests", lambda c: not c.stream, {"stream": False}, stream=True)
        self._try("sampling settings", lambda c: c.sampling == "sampled", {"sampling": "sampled"}, sampling="greedy")
        for choice in forced:
            wanted = {"tool_choice": choice}
            self._try(f"tool_choice {choice}", lambda c, k=choice: c.tool_choice == k, wanted, tool_choice="auto")  # type: ignore[misc]
        probe = self._try("thinking", lambda c: c.thinking is True, {"thinking": True}, thinking=False)
        if probe and probe.raw is not None and THINK_END not in probe.raw and not probe.judgement.message.reasoning:
            self._change("thinking", "the server ignores the switch", lambda c: c.thinking is True, thinking=False)
        both = {"thinking": True, "tool_choice": "required"}
        self._try(
            "forced calls while thinking",
            lambda c: c.thinking is True and c.tool_choice in forced,
            both,
            tool_choice="auto",
        )
        self._try(
            "40 tools",
            lambda c: c.family == "many-tools",
            {"family": "many-tools", "context_tokens": 4000},
            family="simple",
            context_tokens=0,
            prefix="none",
        )
        self._second_turn()

    def _uses(self, applies: Callable[[Case], bool]) -> bool:
        return any(case.recorded is None and applies(case) for case in self._plan.cases)

    def _try(self, name: str, applies: Callable[[Case], bool], wanted: dict[str, Any], **instead: Any) -> Probe | None:
        if not self._uses(applies) or self._sent >= MAX_REQUESTS:
            return None
        probe = self._ask(replace(self._simple, **wanted), attempts=1)
        if probe.refused:
            self._change(name, probe.reason, applies, **instead)
        return None if probe.judgement.outcome is Outcome.ERROR else probe

    def _change(self, name: str, why: str, applies: Callable[[Case], bool], **instead: Any) -> None:
        cases = self._plan.cases
        self._plan.cases = [replace(c, **instead) if c.recorded is None and applies(c) else c for c in cases]
        self._plan.notes.append(f"Dropped {name} ({why}).")

    def _second_turn(self) -> None:
        """Finds the field in which this endpoint takes the reasoning back."""
        loops = [case for case in self._plan.cases if case.turns > 1 and case.reasoning_field is None]
        if not loops or self._sent + 4 > MAX_REQUESTS:
            return
        case = replace(max(loops, key=lambda case: bool(case.thinking)), tool_choice="auto")
        first = self._ask(case, attempts=1)
        for field in ("reasoning", "reasoning_content", None):
            self._server.reasoning_field = field
            probe = self._ask(case, Earlier(first.exchange, first.judgement), attempts=1)
            if not probe.refused:
                return
        self._change("later turns", probe.reason, lambda case: case.turns > 1, turns=1)

    def _ask(self, case: Case, earlier: Earlier | None = None, attempts: int = 3) -> Probe:
        """One passing error does not make an endpoint unusable."""
        while True:
            probe = self._ask_once(case, earlier)
            attempts -= 1
            passing = probe.judgement.outcome is Outcome.ERROR and not probe.refused
            if not passing or not attempts or self._sent >= MAX_REQUESTS // 2:
                return probe
            time.sleep(0.3)

    def _ask_once(self, case: Case, earlier: Earlier | None) -> Probe:
        server, builder = self._server, RequestBuilder(self._plan, self._server)
        exchange = builder.build(case, 0, self._plan.servers.index(server) * MAX_REQUESTS + self._sent, earlier)
        self._sent += 1
        chat = self._client.chat(server.api, exchange, builder.encode(exchange), self._settings.timeout)
        ids = chat.judge.token_ids
        raw = self._raw(list(ids)) if ids and server.raw != "off" else None
        judgement = chat.judge.finish(raw, chat.ending)
        if error := refusal(Answer(judgement.status, chat.error_text), server.api, self._settings):
            raise error
        if case.stream and judgement.completion_tokens and judgement.events > 8 and not server.tokens_per_second:
            server.tokens_per_second = judgement.completion_tokens / max(chat.decoding_seconds, 1e-3)
        text = chat.error_text if judgement.outcome is Outcome.ERROR else ""
        return Probe(exchange, judgement, raw, text, bool(ids))

    def _raw(self, ids: list[int]) -> str | None:
        if self._decode:
            try:
                return self._decode(ids)
            except (ValueError, OverflowError, TypeError):
                return ""
        return self._client.detokenize(self._server, ids)


def _hands_over_block(probe: Probe) -> bool:
    message = probe.judgement.message
    if message.calls or DSML not in message.content or Ask(probe.exchange).forbidden:
        return False
    leaked = scan(message.content, thinking=None)
    return not leaked.findings and bool(leaked.message.calls)

"""Plays the cases of one stage in a worker: builds each request, sends it, and records its result."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from urllib.parse import urlsplit

from toolsoak.plan import Plan, Stage
from toolsoak.store import evidence
from toolsoak.store.records import Evidence, Result
from toolsoak.target import tokenizer
from toolsoak.target.access import Access
from toolsoak.text import visible
from toolsoak.workload.deck import deck
from toolsoak.workload.requests import Earlier
from toolsoak_validators import Response

from .pacing import Pacer
from .protocol import Briefing
from .rawtext import Detokenizer
from .sender import Attempt, Sender

_RUNAWAY_BYTES = 1 << 20  # saved of a response that the judge gave up on

Record = Callable[[Result, Evidence | None], None]


class Equipment:
    """What a worker keeps for a whole run."""

    def __init__(self, briefing: Briefing, access: Access) -> None:
        self.plan: Plan = briefing.plan
        self.access, servers = access, briefing.plan.servers
        self.senders = [Sender(self.plan, server, access) for server in servers]
        self.detokenizers = [Detokenizer(server, access) for server in servers]
        self.decode = tokenizer.decoder(briefing.tokenizer) if briefing.tokenizer else None
        self.pacers: defaultdict[tuple[int, int, int], Pacer] = defaultdict(Pacer)  # by case, turn and server
        hosts = [urlsplit(server.root).netloc for server in servers]
        self.replicas = hosts if len(set(hosts)) == len(hosts) else [server.root for server in servers]
        header = self.plan.settings.replica_header
        self.replica_header = header.lower().encode() if header else None

    def close_idle(self) -> None:
        for sender, detokenizer in zip(self.senders, self.detokenizers, strict=True):
            sender.route.close_idle()
            detokenizer.route.close_idle()


class Player:
    def __init__(
        self,
        equipment: Equipment,
        stage: Stage,
        clock_offset: float,
        record: Record,
        crash: Callable[[Exception], None],
    ) -> None:
        self.stage, self._kit, self._record, self._crash = stage, equipment, record, crash
        self._cases = equipment.plan.cases
        self.deck = deck(self._cases, stage, equipment.plan.settings.seed)
        self._offset = clock_offset  # fixed for the stage, so that its rows keep their order
        for (_, _, server), pacer in equipment.pacers.items():
            pacer.change_load(counts_tokens=equipment.plan.servers[server].raw != "off")
        self._sampler = evidence.Sampler()

    def turns_from(self, index: int) -> int:
        number, turn = self.deck[index % len(self.deck)]
        return self._cases[number].turns - turn

    def play(self, index: int, first_index: int, earlier: Earlier | None) -> tuple[Attempt, Earlier | None]:
        """Sends one request. Returns it, and what the case's next turn needs. It is recorded even if killed."""
        number, turn = self.deck[index % len(self.deck)]
        case, kit = self._cases[number], self._kit
        server = self.stage.server
        if server is None:  # shifted with each pass through the deck, so that every server gets every case
            server = (first_index % len(self.deck) + first_index // len(self.deck)) % len(kit.senders)
        sender = kit.senders[server]
        attempt = Attempt(sender.builder.build(case, self.stage.number, index, earlier))
        try:
            sender.send(attempt, kit.pacers[number, turn, server], case.hang_up)
        finally:
            start = attempt.start
            result = Result(
                self.stage.number, index, number, turn, self._replica(attempt, server), start + self._offset
            )
            result.ttft = attempt.first - start if attempt.first else None
            result.duration = max(attempt.end - start, 0.0)
            self._with_raw_text(attempt, server, partial(self._finish, attempt, result))
        if turn + 1 == case.turns:
            return attempt, None
        return attempt, Earlier(attempt.exchange, attempt.judge.finish(None, attempt.ending))

    def _replica(self, attempt: Attempt, server: int) -> str:
        named = attempt.headers.get(self._kit.replica_header) if self._kit.replica_header else None
        if named is None:
            return self._kit.replicas[server]
        return visible(self._kit.access.scrub(named.decode(errors="replace"), error=False))[:80]

    def _with_raw_text(self, attempt: Attempt, server: int, finish: Callable[[str | None], None]) -> None:
        attempt.judge.close()
        ids, mode = attempt.judge.token_ids, self._kit.plan.servers[server].raw
        if not ids or mode == "off":
            finish(None)
        elif mode == "tokenizer":
            finish(self._decode(ids))
        else:
            self._kit.detokenizers[server].decode(ids, finish)

    def _decode(self, ids: Sequence[int]) -> str | None:
        try:
            return self._kit.decode(ids) if self._kit.decode else None
        except (ValueError, OverflowError, TypeError):
            return None

    def _finish(self, attempt: Attempt, result: Result, raw: str | None) -> None:
        try:
            self._record(result, self._judge(attempt, result, raw))
        except Exception as error:  # this may run in the detokenizer's greenlet, where no user would see it
            self._crash(error)

    def _judge(self, attempt: Attempt, result: Result, raw: str | None) -> Evidence | None:
        judgement = attempt.judge.finish(raw, attempt.ending, attempt.detail)
        result.take(judgement)
        case, saved = self._cases[result.case], None
        if self.stage.keep_all or self._sampler.wants((case.family, case.stream, result.outcome), result.symptoms):
            exchange, content_type = attempt.exchange, attempt.headers.get(b"content-type")
            exchange.raw, exchange.ending, exchange.ending_detail = raw, attempt.ending, attempt.detail
            exchange.response = Response(attempt.status, content_type.decode("latin-1") if content_type else None)
            context = {
                "stage": self.stage.name,
                "concurrency": self.stage.concurrency,
                "case": case.id,
                "case_number": result.case,
                "turn": result.turn,
                "variables": case.variables(),
                "replica": result.replica,
                "start": result.start,
            }
            body = attempt.body()
            if attempt.judge.stopped and len(body) > _RUNAWAY_BYTES:
                body, context["body_cut_at"] = body[:_RUNAWAY_BYTES], _RUNAWAY_BYTES
            line = evidence.line(exchange, body, judgement, self._kit.access, context)
            saved = Evidence(result.stage, result.symptoms, line)
        return saved

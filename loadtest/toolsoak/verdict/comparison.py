"""Two runs side by side: what changed, whether that is more than chance, and which layer it points to."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import sha256

import msgspec
import numpy as np
from scipy.special import ndtr

from toolsoak.plan import Plan
from toolsoak.plan.schedule import MIN_JUDGED
from toolsoak.text import duration, percent
from toolsoak_validators import BOUNDARIES, Boundary

from .assess import Assessment
from .concentration import first_boundary
from .figures import rate_of
from .onset import BUDGET
from .rows import CORRUPT, KINDS, MISMATCH, End, Kind, Mask
from .stats import Sample, pooled
from .summary import Rate, Verdict
from .wording import share

_NOTABLE_SLOWDOWN = 1.2
_UNCOMPARED = ("base_urls", "workload", "model", "metadata", "ca_pem", "tokenizer", "api_key_env")
_UNCOMPARED_PREFIXES = ("master_", "metrics_")


@dataclass
class Comparison:
    verdict: Verdict = "pass"
    headline: str = ""
    boundary: Boundary | None = None
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rates: list[list[str]] = field(default_factory=list)
    differences: list[list[str]] = field(default_factory=list)
    corruption: dict[int, tuple[Rate, Rate]] = field(default_factory=dict)

    @property
    def next_test(self) -> str:
        return BOUNDARIES[self.boundary].next_test if self.boundary else ""

    @property
    def word(self) -> str:
        return {"pass": "no regression", "fail": "regression", "inconclusive": "inconclusive"}[self.verdict]


def _numbers(run: Assessment, level: int) -> list[int]:
    stages = enumerate(run.summary.stages, 1)
    return [
        n
        for n, stage in stages
        if stage.concurrency == level and stage.requests and stage.role not in ("reference", "alone")
    ]


def _sample(run: Assessment, levels: list[int], events: Mask, trials: Mask) -> Sample:
    return pooled(run.rows.sample(run.rows.span(n), events, trials) for level in levels for n in _numbers(run, level))


def _of_kind(run: Assessment, levels: list[int], kind: Kind) -> Sample:
    return _sample(run, levels, run.rows.end == kind.end, run.rows.among(kind.among))


def _stratified(kind: Kind, pairs: list[tuple[Sample, Sample]]) -> float:
    """Evidence that the second run is worse over all levels, however unequal the runs' sizes at each.

    Pooling is sound where both runs weigh the levels alike, so each level is cut down to the smaller run's size.
    """

    def cut_down(one: Sample, size: int) -> Sample:
        scale = size / one.trials if one.trials else 0
        return Sample(round(one.events * scale), size, one.spread * scale)

    sizes = [min(a.trials, b.trials) for a, b in pairs]
    sides = [pooled(cut_down(pair[side], size) for pair, size in zip(pairs, sizes, strict=True)) for side in (0, 1)]
    return kind.test(*sides)


def compare(a: Assessment, b: Assessment, max_slowdown: float | None = None) -> Comparison:
    result = Comparison(differences=[["what", "A", "B"], *_differences(a.run.plan, b.run.plan)])
    levels = sorted(n for n in {stage.concurrency for stage in a.summary.stages} if _numbers(a, n) and _numbers(b, n))
    result.rates = [["level", "A corrupt", "A 95% bounds", "B corrupt", "B 95% bounds", "A mismatch", "B mismatch"]]
    for level in levels:
        rates = result.corruption[level] = (
            rate_of(_of_kind(a, [level], CORRUPT)),
            rate_of(_of_kind(b, [level], CORRUPT)),
        )
        cells = [cell for one in rates for cell in (share(one), f"{percent(one.low)} – {percent(one.high)}")]
        result.rates.append([str(level), *cells, *(share(_of_kind(run, [level], MISMATCH)) for run in (a, b))])
    worse, better = _fault_changes(a, b, levels, result)
    result.changes += _symptom_changes(a, b, levels)
    onsets = [run.summary.onset_concurrency for run in (a, b)]
    if onsets[0] != onsets[1]:
        result.changes.append(f"Onset concurrency: {onsets[0] or 'none'} in A, {onsets[1] or 'none'} in B.")
    slowdowns = list(_latency_changes(a, b, levels))
    result.changes += [text for _, text in slowdowns]
    too_slow = max_slowdown is not None and any(ratio > max_slowdown for ratio, _ in slowdowns)
    if a.summary.verdict != b.summary.verdict:
        result.changes.append(f"The verdict is {a.summary.verdict} in A and {b.summary.verdict} in B.")
    changed = worse or better
    if changed:
        result.boundary = _blame(*((a, b) if worse else (b, a)), changed[0], result)
    cause = f" The change is at {result.boundary}." if result.boundary not in (None, Boundary.UNKNOWN) else ""
    if worse or too_slow:
        result.verdict, result.headline = "fail", f"B has more {worse[0].plural}.{cause}" if worse else "B is slower."
    elif doubt := _doubt(a, b, levels):
        result.verdict, result.headline = "inconclusive", doubt
    else:
        result.headline = f"B has fewer {better[0].plural}.{cause}" if better else "B is not shown to be worse than A."
    result.warnings += _warnings(a, b, levels, result)
    return result


def _doubt(first: Assessment, second: Assessment, levels: list[int]) -> str | None:
    """Why the absence of a significant change says too little."""
    a, b = first.summary.verdict, second.summary.verdict
    if not levels:
        return "The runs have no level in common."
    if min(_of_kind(run, levels, CORRUPT).trials for run in (first, second)) < MIN_JUDGED:
        return f"One run has under {MIN_JUDGED} judged responses at the shared levels. Run it with more --requests."
    if b == "fail" and a != "fail":
        return "B fails and A does not, but at the shared levels that could be chance. Run both with more --requests."
    if "inconclusive" in (a, b):
        return f"{'B' if b == 'inconclusive' else 'A'} is inconclusive itself. Its report says what would settle it."
    return None


def _warnings(a: Assessment, b: Assessment, levels: list[int], result: Comparison) -> Iterator[str]:
    things = sorted({row[0].partition(":")[0] for row in result.differences[1:]} - {"address"})
    if len(things) > 1:
        yield f"{len(things)} things differ ({', '.join(things)}), so no one of them is shown to be the cause."
    elif things == ["workload"]:
        yield "The runs sent different requests, so a change may be the workload's and not the server's."
    for name, run in (("A", a), ("B", b)):
        if only := sorted({stage.concurrency for stage in run.summary.stages if stage.requests} - set(levels)):
            yield f"Only {name} ran at concurrency {', '.join(map(str, only))}, so nothing is compared there."
    if a.summary.verdict == b.summary.verdict == "fail":
        yield "Both runs fail on their own."


def _fault_changes(
    a: Assessment, b: Assessment, levels: list[int], result: Comparison
) -> tuple[list[Kind], list[Kind]]:
    """The kinds of fault that B has more of, and fewer of."""
    found: tuple[list[Kind], list[Kind]] = ([], [])
    for kind in KINDS if levels else ():
        both = [(_of_kind(a, [level], kind), _of_kind(b, [level], kind)) for level in levels]
        for side, word, pairs in ((0, "More", both), (1, "Fewer", [(y, x) for x, y in both])):
            at = [n for n, pair in zip(levels, pairs, strict=True) if kind.test(*pair) < BUDGET / 2 / len(levels)]
            if at or _stratified(kind, pairs) < BUDGET / 2:
                found[side].append(kind)
                where = f"at concurrency {', '.join(map(str, at))}" if at else "over all levels"
                rates = [share(_of_kind(run, at or levels, kind)) for run in (a, b)]
                result.changes.append(f"{word} {kind.plural} in B {where}: {rates[0]} in A, {rates[1]} in B.")
    return found


def _symptom_changes(a: Assessment, b: Assessment, levels: list[int]) -> Iterator[str]:
    names = sorted({one.symptom for run in (a, b) for one in run.summary.symptoms})
    for name in names:
        masks = [(run, run.rows.has(name), run.rows.end != End.ABORTED) for run in (a, b)]
        pairs = [(_sample(a, [n], *masks[0][1:]), _sample(b, [n], *masks[1][1:])) for n in levels]
        p = min(_stratified(CORRUPT, pairs), _stratified(CORRUPT, [(y, x) for x, y in pairs]))
        if p < BUDGET / len(names):
            yield f"{name}: {share(pooled(x for x, _ in pairs))} in A, {share(pooled(y for _, y in pairs))} in B."


def _latency_changes(a: Assessment, b: Assessment, levels: list[int]) -> Iterator[tuple[float, str]]:
    for label, column in (("time to first token", "ttft"), ("duration", "duration")):
        for level in levels:
            sides = []
            for run in (a, b):
                values = getattr(run.rows, column)[
                    np.isin(run.rows.stage, _numbers(run, level)) & (run.rows.end == End.CLEAN)
                ]
                sides.append(np.sort(values[np.isfinite(values)]))
            x, y = sides
            if min(len(x), len(y)) < 20 or not np.median(x) or not np.median(y):
                continue
            # Mann-Whitney, by its normal approximation.
            wins, pairs = float(np.searchsorted(x, y).sum()), len(x) * len(y)
            p = 2 * ndtr(-abs(wins - pairs / 2) / np.sqrt(pairs * (len(x) + len(y) + 1) / 12))
            before, after = float(np.median(x)), float(np.median(y))
            if p < BUDGET / (2 * len(levels)) and max(after / before, before / after) >= _NOTABLE_SLOWDOWN:
                times = f"{duration(before)} in A, {duration(after)} in B ({after / before:,.2f} times)"
                yield after / before, f"Median {label} at concurrency {level}: {times}."


def _blame(good: Assessment, bad: Assessment, kind: Kind, result: Comparison) -> Boundary | None:
    """The layer of the faults that one run has beyond the other's."""
    counts = [run.rows.boundaries(run.rows.end == kind.end) for run in (good, bad)]
    excess = Counter(
        {layer: round(n - counts[0][layer] * len(bad.rows) / len(good.rows)) for layer, n in counts[1].items()}
    )
    layer = excess.most_common(1)[0][0] if +excess else first_boundary(bad.rows, bad.rows.end == kind.end)
    if layer is Boundary.SERVER_PARSER and good.rows.raw_checked.any() and bad.rows.raw_checked.any():
        result.changes.append("The raw text is sound and only the parsed message differs: the parser, not the weights.")
    elif layer is Boundary.GENERATION and not good.rows.raw_checked.any():
        result.warnings.append(
            "Only one run had its raw text checked, so the other's parser may be hiding the same damage."
        )
        return Boundary.UNKNOWN
    elif layer is Boundary.GENERATION:
        result.changes.append("The raw text degrades in one run alone: its quant, build or flags.")
        layer = Boundary.RUNTIME
    return layer


def _recorded(plan: Plan) -> dict[str, str]:
    server, settings = plan.servers[0], msgspec.structs.asdict(plan.settings)
    written = [case.recorded.request if case.recorded else case for case in plan.cases]
    digest = sha256(msgspec.json.encode(written)).hexdigest()[:8]
    facts = {
        "address": ", ".join(one.api for one in plan.servers),
        "model": server.model,
        "server version": server.version,
        "context length": server.context_length,
        "raw text": "off" if server.raw == "off" else "on",
        "workload": f"{len(plan.cases)} cases, digest {digest}",
        "toolsoak version": plan.toolsoak_version,
        **{("model: repository" if key == "model_repository" else key): value for key, value in server.details.items()},
        **{f"metadata {key}": value for key, value in plan.settings.metadata.items()},
        **{
            f"--{k.replace('_', '-')}": v
            for k, v in settings.items()
            if k not in (*_UNCOMPARED, "raw") and not k.startswith(_UNCOMPARED_PREFIXES)
        },
    }
    return {key: str(value) for key, value in facts.items() if value is not None}


def _differences(a: Plan, b: Plan) -> Iterator[list[str]]:
    first, second = _recorded(a), _recorded(b)
    for key in first | second:
        if first.get(key) != second.get(key):
            yield [key, first.get(key, "not set"), second.get(key, "not set")]

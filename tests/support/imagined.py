"""Whole runs drawn from a model of a server, with the real schedule, confirm stages and verdict, but no I/O."""

from collections import Counter
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from toolsoak.plan import Plan, Server, Settings, schedule
from toolsoak.store.reader import Run, StageLog
from toolsoak.store.records import Finished
from toolsoak.verdict.assess import summarise
from toolsoak.verdict.confirmation import confirmation
from toolsoak.verdict.rows import End, Rows
from toolsoak.workload.deck import deck
from toolsoak.workload.presets import preset_cases

CASES = list(preset_cases("default", 131_072))
_DECKS = {}


def steady(rate):
    return lambda rng, stage, start, case: np.full(len(start), rate)


def episodes(rate, length):
    """The same mean rate, but all of it in episodes of about `length` requests, in which half are wrong."""

    def chance(rng, stage, start, case):
        bad, at, inside = np.zeros(len(start)), 0, rng.random() < 2 * rate
        while at < len(start):
            span = rng.geometric(1 / length if inside else 2 * rate / (1 - 2 * rate) / length)
            bad[at : at + span] = 0.5 * inside
            at, inside = at + span, not inside
        return bad

    return chance


def from_level(level, rate, below=0.0):
    return lambda rng, stage, start, case: np.full(len(start), rate if stage.concurrency >= level else below)


def imagine(chance, end=End.MISMATCH, seed=0, cases=CASES, **settings):
    """The summary of a run in which each request takes a second and ends as `end` with this chance.

    `end` may be a function of the stage.
    """
    rng, settings = np.random.default_rng(seed), Settings(**settings)
    plan = Plan(nonce=1, started_at=0, settings=settings, servers=[Server(api="", model="m")], cases=cases)
    plan.stages = schedule.stages(settings, cases, 50)
    run, parts = Run(Path(), plan, finished=Finished(0)), []

    def play(stage):
        stage = replace(stage, number=len(run.stages) + 1)
        clock = parts[-1][1][-1] + 1 if parts else 0.0
        size = stage.requests or int(stage.duration * stage.concurrency)
        key = (len(cases), stage.heavy, tuple(stage.mix or ()))
        order = _DECKS[key] = _DECKS[key] if key in _DECKS else np.array(deck(cases, stage, 0))
        case, turn = order[np.arange(size) % len(order)].T
        start = clock + np.arange(size) / stage.concurrency
        ends = np.where(
            rng.random(size) < chance(rng, stage, start, case), end(stage) if callable(end) else end, End.CLEAN
        )
        ends[np.array([one.hang_up for one in cases])[case]] = End.ABORTED
        run.stages.append(StageLog(stage, clock))
        parts.append((np.full(size, stage.number), start, ends, case, turn))

    for stage in plan.stages:
        while stage.role == "recovery" and (extras := confirmation(run, _rows(cases, parts))):
            for extra in extras:
                play(extra)
        play(stage)
    return summarise(run, _rows(cases, parts))


def _rows(cases, parts):
    stage, start, end, case, turn = map(np.concatenate, zip(*parts, strict=True))
    ones, zeros = np.ones(len(stage)), np.zeros(len(stage), np.int16)
    return Rows(
        cases, ["one"], Counter(), stage, start, end, case, turn, replica=zeros, ttft=ones / 10, duration=ones,
        prompt_tokens=ones, completion_tokens=ones, raw_checked=ones > 0, boundary=zeros - 1,
        symptoms=zeros.astype(np.uint64),
    )  # fmt: skip

"""How often the verdict is wrong, over runs of the default plan that are drawn from a model of a server."""

from support.imagined import episodes, from_level, imagine, steady

from .harness import header, row

RUNS = 400


def share(test, chance, **settings):
    return f"{sum(test(imagine(chance, seed=seed, **settings)) for seed in range(RUNS)) / RUNS:.1%}"


def failed(run):
    return run.verdict != "pass"


if __name__ == "__main__":
    rates = (0.002, 0.02, 0.1)
    header("False alarms on a model that is wrong", *(f"{rate:.1%} of the time" for rate in rates))
    noises = {"steadily": steady, **{f"in episodes of {n} requests": lambda r, n=n: episodes(r, n) for n in (10, 40)}}
    for name, noise in noises.items():
        row(name, *(share(failed, noise(rate), max_mismatch_rate=0.5 if rate > 0.05 else None) for rate in rates))
    levels = (3, 8, 33, 256)
    header("Mismatches rise from 0% to 5% at level", *levels)
    row("Found", *(share(failed, from_level(level, 0.05)) for level in levels))

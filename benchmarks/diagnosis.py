"""How often `ox.diagnose` names a planted fault first, and how often it faults a healthy run."""

import sys
import time
import warnings

import planted
import planted_later
from timing import header, report

import optexplore as ox


def score(title, cases):
    """`cases` pairs each right answer, or None for a healthy run, with a function that makes it."""
    right = confirmed = slowest = 0
    for index, (cause, make) in enumerate(cases):
        with warnings.catch_warnings(action="ignore"):
            run = make().advance(progress=False)
        started = time.perf_counter()
        found = ox.diagnose(run, progress=False)
        slowest = max(slowest, time.perf_counter() - started)
        first = next(iter(found.findings), None)
        right += (hit := (first and first.cause) == cause)
        confirmed += bool(hit and first and first.confirmed)
        if not hit or "-v" in sys.argv or "could not" in " ".join(found.notes):
            print(f"\n{title} {index}, {cause or 'healthy'}: {found!r}", flush=True)
    print(f"\n{title}: {right} of {len(cases)} right, {confirmed} confirmed")
    report("  slowest diagnosis, in seconds", slowest, at_most=60)
    return right / len(cases)


def faults(table):
    return [(cause, make) for cause, cases in table.items() for make in cases]


if __name__ == "__main__":
    header()
    report("  right cause first", score("faults", faults(planted.FAULTS)), at_least=0.9)
    report("  right cause first", score("later", faults(planted_later.FAULTS)), at_least=0.9)
    healthy = [(None, make) for make in planted.HEALTHY]
    report("  false alarms", 1 - score("healthy", healthy), at_most=0.05)

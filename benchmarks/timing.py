"""Timing rivals in turns, so that a machine's changing speed affects them alike."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def in_turns(rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Each rival's seconds in each round, after one round of warming up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for round_ in range(rounds + 1):
        for name in list(rivals)[:: -1 if round_ % 2 else 1]:
            times[name].append(seconds(rivals[name]))
    return {name: taken[1:] for name, taken in times.items()}


def ratio(top: list[float], bottom: list[float]) -> float:
    """The median of the round-by-round ratios."""
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))


def report(what: str, value: float, at_least: float = 0, at_most: float = float("inf")) -> None:
    target = f"at least {at_least:.3g}" if at_least else f"at most {at_most:.3g}"
    verdict = "met" if at_least <= value <= at_most else "MISSED"
    print(f"{what}: {value:.3g} (target {target}, {verdict})", flush=True)


def header() -> None:
    card = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(
        f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads{card}"
    )

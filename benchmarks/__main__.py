"""Times tensorbackend beside NumPy, numba, JAX, PyTorch and torch.compile, and prints a Markdown table."""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.chart import draw
from benchmarks.engines import ENGINES, OURS
from benchmarks.measure import CEILINGS
from benchmarks.suites import Workload, workloads

Timings = dict[str, dict[str, Any]]


def in_new_process(engine: str, names: list[str], options: argparse.Namespace, *, cold: bool = False) -> Timings:
    """Each engine has a process of its own, so that their thread pools do not compete."""
    command = [sys.executable, "-m", "benchmarks.measure", engine]
    command += map(str, (options.seconds, options.timeout, options.instances or ""))
    found: Timings = {}
    with tempfile.TemporaryDirectory() as cache:
        caches = ["TENSORBACKEND_CACHE_DIR", *["TORCHINDUCTOR_CACHE_DIR"] * cold]
        environment = os.environ | dict.fromkeys(caches, cache)
        # In a group of its own, so that a compiler that it started ends with it.
        done = subprocess.run(command + names, env=environment, capture_output=True, text=True, process_group=0)
    for line in done.stdout.splitlines():
        found.update(json.loads(line) if line.startswith("{") else {})
    if left := [name for name in names if name not in found]:
        found[left[0]] = {"error": done.stderr[-200:] or "no result in time"}
        found |= in_new_process(engine, left[1:], options, cold=cold) if left[1:] else {}
    return found


def run_suite(suite: str, names: list[str], options: argparse.Namespace) -> dict[str, Timings]:
    """By workload, then by engine. Engines take turns and each keeps its best round, so a slow spell decides little."""
    cold = suite == "shapes"
    timings: dict[str, Timings] = {name: {} for name in names}
    for engine in options.engines.split(",") * options.rounds:
        # What has failed, or has taken seconds, gains nothing from another round.
        due = [name for name in names if timings[name].get(engine, {"seconds": 0}).get("seconds", math.inf) < 2]
        for group in [[name] for name in due] if cold or not due else [due]:
            for name, found in in_new_process(engine, group, options, cold=cold).items():
                rounds = timings[name].get(engine, found), found
                timings[name][engine] = min(rounds, key=lambda each: each.get("seconds", math.inf))
    return timings


def compare(timings: Timings) -> tuple[str, float]:
    """The fastest peer and its time over ours. Raises unless we ran and agree with the first peer."""
    peers = {engine: found for engine, found in timings.items() if engine != OURS and "error" not in found}
    if "error" in timings[OURS] or not peers:
        raise SystemExit(f"nothing to compare: { {engine: found.get('error') for engine, found in timings.items()} }")
    want = np.array(next(iter(peers.values()))["sample"])
    if not np.linalg.norm(timings[OURS]["sample"] - want) <= 1e-4 * np.linalg.norm(want):
        raise SystemExit("our result differs from the peer's")
    fastest = min(peers, key=lambda engine: peers[engine]["seconds"])
    return fastest, peers[fastest]["seconds"] / timings[OURS]["seconds"]


def share_of_ceiling(workload: Workload, ours: dict[str, Any], ceilings: dict[str, float]) -> str:
    if workload.flops is not None:
        return f"{workload.flops() / ours['seconds'] / ceilings['flops']:.0%} of product"
    moves_memory = workload.suite in ("fused", "permute") and ours["bytes"] > 2**20
    return f"{ours['bytes'] / ours['seconds'] / ceilings['bytes']:.0%} of copy" if moves_memory else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="suites or workloads (default: all)")
    parser.add_argument("--engines", default=",".join(ENGINES), help="default: %(default)s")
    parser.add_argument("--instances", type=Path, help="a JSON file of networks to contract instead")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timed passes for each engine and workload")
    parser.add_argument("--rounds", type=int, default=2, help="how often each engine is timed")
    parser.add_argument("--timeout", type=int, default=45, help="seconds for each engine and workload")
    parser.add_argument("--chart", type=Path, help="draw the ratios in this file")
    options = parser.parse_args()
    engines = options.engines.split(",")
    known = workloads(options.instances)
    chosen = {name: w for name, w in known.items() if not options.names or {name, w.suite} & set(options.names)}
    if not chosen or OURS not in engines or not set(engines) <= ENGINES.keys():
        parser.error(f"choose workloads from {', '.join(known)}, and {OURS} and others from {', '.join(ENGINES)}")

    ceilings = in_new_process(CEILINGS, [], options)[CEILINGS]
    print(f"Ceilings: copy {ceilings['bytes'] / 1e9:.0f} GB/s, product {ceilings['flops'] / 1e9:.0f} GFLOP/s.\n")
    columns = [*engines, "Speed-up", "First call, s", "Ceiling"]
    print(f"| Milliseconds | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
    bars, means = [], []
    for suite in dict.fromkeys(workload.suite for workload in chosen.values()):
        names, ratios = [name for name, workload in chosen.items() if workload.suite == suite], []
        for name, timings in run_suite(suite, names, options).items():
            peer, ratio = compare(timings)
            ratios.append(ratio)
            bars.append((f"{suite}: {name}", peer, ratio))
            cells = ["-" if "error" in found else _figure(found["seconds"] * 1e3) for found in timings.values()]
            first = timings[OURS]["first"]
            share = share_of_ceiling(chosen[name], timings[OURS], ceilings)
            print(f"| {suite}: {name} | {' | '.join(cells)} | {ratio:.2f}x | {first:.2f} | {share} |", flush=True)
        means.append(f"{suite} {statistics.geometric_mean(ratios):.2f}x")
    print(f"\nGeometric means against the fastest peer: {', '.join(means)}.")
    if options.chart:
        draw(bars, options.chart)


def _figure(value: float) -> str:
    return np.format_float_positional(value, 3, fractional=False, trim="-")


if __name__ == "__main__":
    main()

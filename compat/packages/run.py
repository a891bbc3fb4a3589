"""Differentiate calls into published packages, and hold each against central differences.

    python compat/packages/run.py                 # All calls
    python compat/packages/run.py -v -k astropy   # Some, with tracebacks
    python compat/packages/run.py --write         # Also rewrite the table in docs/packages.md

Each package runs in a process of its own. A call is *right* if its value and gradient are, *loud*
if it raises or gives a GradientWarning, and *wrong* otherwise. It *compiles* if jit replays it and
is right at other points too.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import inspect
import multiprocessing
import re
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import npgrad

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "packages.md"
STEP, TOLERANCE = 1e-6, 1e-4  # Both are relative.
FACTORS = 1.0, 1.0, 1.0, 1.0, 1.001, 0.999  # The first calls may fill the package's caches.


class Outcome(NamedTuple):
    package: str
    version: str
    field: str
    call: str
    verdict: str
    compiles: bool
    reason: str


def is_right(f: Callable[..., Any], x: Any, value: Any, gradient: Any) -> bool:
    sizes = np.where(x == 0, 1, np.abs(x))
    changes = np.array([f(x + h) - f(x - h) for h in np.diag(STEP * sizes)]) / (2 * STEP)
    noise = 1e-6 * np.max(np.abs(changes)) + 1e-8 * abs(value)
    is_same = np.isclose(value, f(x.copy()), rtol=1e-9, atol=0)
    return bool(is_same and np.allclose(gradient * sizes, changes, rtol=TOLERANCE, atol=noise))


def judge(f: Callable[..., Any], verbose: bool) -> tuple[str, bool, str]:
    """Return the verdict on a call, whether it compiles, and why not."""
    x = np.array(inspect.signature(f).parameters["x"].default, dtype=float)
    verdict = "loud"
    try:
        if not is_right(f, x, *npgrad.value_and_grad(f)(x)):
            return "wrong", False, "without jit"
        verdict, compiled = "right", npgrad.jit(npgrad.value_and_grad(f), strict=True)
        for factor in FACTORS:
            replays = compiled.stats().replays
            if not is_right(f, x * factor, *compiled(x * factor)):
                return "wrong", False, "under jit"
        has_replayed = compiled.stats().replays > replays
        return verdict, has_replayed, "" if has_replayed else str(compiled.stats().reasons)
    except Exception as error:  # noqa: BLE001 - any error is loud.
        if verbose:
            traceback.print_exc()
        return verdict, False, f"{type(error).__name__}: {error}".splitlines()[0]


def try_package(path: Path, patterns: list[str], verbose: bool) -> list[Outcome]:
    warnings.simplefilter("ignore")
    scope = runpy.run_path(str(path), run_name=path.stem)
    warnings.simplefilter("error", npgrad.GradientWarning)
    package = scope["PACKAGE"], importlib.metadata.version(scope["PACKAGE"]), scope["FIELD"]
    return [
        Outcome(*package, name, *judge(f, verbose))
        for name, f in scope.items()
        if inspect.isfunction(f) and f.__module__ == path.stem and not name.startswith("_")
        if any(pattern in f"{path.stem}.{name}" for pattern in patterns)
    ]


def totals(outcomes: list[Outcome]) -> list[int]:
    verdicts = [outcome.verdict for outcome in outcomes]
    compiling = sum(outcome.compiles for outcome in outcomes)
    return [len(outcomes), verdicts.count("right"), compiling, verdicts.count("wrong")]


def table(outcomes: list[Outcome]) -> str:
    rows = [["Package", "Field", "Calls", "Right", "Compile", "Wrong"], ["---"] * 6]
    for package, version, field in dict.fromkeys(outcome[:3] for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.package == package]
        rows.append([f"{package} {version}", field, *map(str, totals(own))])
    rows.append(["**All**", "", *[f"**{count}**" for count in totals(outcomes)]])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help="comma-separated parts of names: package[_calls.f]")
    parser.add_argument("-v", action="store_true", help="print tracebacks")
    parser.add_argument("--calls", type=Path, default=HERE / "calls", help="their folder")
    parser.add_argument("--write", action="store_true", help="rewrite the table in the docs")
    args = parser.parse_args()
    patterns = args.k.split(",")
    packages = [pattern.partition(".")[0] for pattern in patterns]
    paths = [p for p in sorted(args.calls.glob("*.py")) if any(k in p.stem for k in packages)]
    outcomes: list[Outcome] = []
    with ProcessPoolExecutor(
        2, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for found in pool.map(partial(try_package, patterns=patterns, verbose=args.v), paths):
            outcomes += found
            for each in found:
                if not each.compiles:
                    print(f"{each.verdict:5} {each.package} {each.call}: {each.reason}", flush=True)
    calls, right, compiling, wrong = totals(outcomes)
    print(f"{calls} calls: {right} right, of which {compiling} compile; {wrong} wrong")
    if args.write:
        PAGE.write_text(re.sub(r"\| Package .*\n(\|.*\n)*", table(outcomes), PAGE.read_text()))
    return int(wrong > 0 or not calls)


if __name__ == "__main__":
    sys.exit(main())

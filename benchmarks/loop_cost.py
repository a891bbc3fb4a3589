"""Time gradients of long loops, or Jacobians, beside the plain program and a version for JAX.

    python benchmarks/loop_cost.py loops [-k garch,waves] [--tools eager,jit,jax] [--json out.json]
    python benchmarks/loop_cost.py loop_programs
    python benchmarks/loop_cost.py loop_kernels
    python benchmarks/loop_cost.py matrices

Each tool gets a new process and an empty kernel cache, and is stopped at --timeout or --memory.
Every call is at a new point, as in an optimiser, so a compiled function pays for each branch that
goes another way. A time is the lowest mean of several slices. "first" is the first call, compiling
included. The last result is held against finite differences of the plain program.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

WARM_UP, SLICES, SLICE_SECONDS, SLOW_SECONDS = 5, 6, 0.15, 4.0


def build(tool, suite, name):
    """The plain function, its starting point, and the derivative to time."""
    f, start, *derive = getattr(import_module(suite), name)()
    if tool == "plain":
        return f, start, f
    if tool == "jax":
        jax = import_module("jax")
        jax.config.update("jax_enable_x64", True)
        theirs = getattr(import_module(f"{suite}_in_jax"), name)
        call = theirs() if derive else jax.jit(jax.value_and_grad(theirs))
        return f, start, lambda x: jax.block_until_ready(call(x))
    npgrad = import_module("npgrad")
    call = derive[0](npgrad) if derive else npgrad.value_and_grad(f)
    return f, start, npgrad.jit(call) if tool == "jit" else call


def is_right(f, x, result):
    u = np.random.default_rng(2).normal(size=x.shape)
    u *= np.abs(x) if x.size < 50 else 1
    check = _is_gradient if isinstance(result, tuple) else _is_matrix
    return check(f, x, u, result)


def _is_matrix(f, x, u, matrix):
    """Of the first derivatives, or if ``f`` is a scalar, of the second."""
    value, found = f(x), np.asarray(matrix @ u)
    if np.ndim(value):
        estimates = ((f(x + h * u) - f(x - h * u)) / (2 * h) for h in (1e-7, 1e-6, 1e-8))
    elif abs(matrix - matrix.T).max() > 1e-8 * abs(matrix).max():
        return False
    else:
        found = u @ found
        estimates = ((f(x + h * u) - 2 * value + f(x - h * u)) / h**2 for h in (1e-4, 1e-5))
    return any(np.linalg.norm(found - e) <= 1e-4 * np.linalg.norm(e) for e in estimates)


def _is_gradient(f, x, u, result):
    value, (found, gradient) = f(x), result
    is_single = np.result_type(value) == np.float32
    steps, rounding, error = (
        ((1e-3,), 1e-5, 1e-2) if is_single else ((1e-7, 1e-6, 1e-8), 1e-8, 1e-4)
    )
    estimates = ((f(x + h * u) - f(x - h * u)) / (2 * h) for h in steps)
    agrees = any(np.isclose(np.vdot(gradient, u), e, rtol=error, atol=0) for e in estimates)
    return agrees and np.isclose(found, value, rtol=rounding, atol=0)


def measure(tool, suite, name, pipe):
    rng = np.random.default_rng(1)

    def timed():
        nonlocal x, result
        x = start * (1 + 0.02 * rng.uniform(-1, 1, start.shape))
        before = perf_counter()
        result = call(x)
        return perf_counter() - before

    def one_slice():
        times = [timed()]
        while sum(times) < SLICE_SECONDS:
            times.append(timed())
        return statistics.fmean(times)

    try:
        (f, start, call), x, result = build(tool, suite, name), None, None
        first, means = timed(), [timed()]
        if means[0] < SLOW_SECONDS:
            for _ in range(WARM_UP):
                means.append(timed())
            means = [one_slice() for _ in range(SLICES if min(means) < 1 else 2)]
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        status = "ok" if tool == "plain" or is_right(f, x, result) else "WRONG"
        pipe.send({"status": status, "ms": 1e3 * min(means), "first": first, "MB": megabytes})
    except Exception as error:  # noqa: BLE001 - shown in the table
        print(f"{name}, {tool}: {type(error).__name__}: {error}", file=sys.stderr)
        pipe.send({"status": "error"})


def in_own_process(measure, tool, name, args):
    context = multiprocessing.get_context("spawn")
    pipe, child = context.Pipe()
    with tempfile.TemporaryDirectory() as os.environ["NPGRAD_CACHE_DIR"]:
        process = context.Process(target=measure, args=(tool, args.suite, name, child))
        process.start()
        child.close()
        deadline = perf_counter() + args.timeout
        try:
            while not pipe.poll(0.1):
                if perf_counter() > deadline:
                    return {"status": "timeout"}
                if psutil.Process(process.pid).memory_info().rss > args.memory * 1e9:
                    return {"status": "memory"}
            return pipe.recv()
        except (EOFError, psutil.Error):
            return {"status": "died"}
        finally:
            process.kill()
            process.join()


def ratios(row):
    times = {tool: found["ms"] for tool, found in row.items() if found["status"] == "ok"}
    pairs = ("eager", "plain"), ("jit", "plain"), ("jit", "jax")
    return {f"{a}/{b}": times[a] / times[b] for a, b in pairs if a in times and b in times}


def cell(tool, found):
    if found["status"] != "ok":
        return f"{tool} {found['status']}"
    first = "" if tool == "plain" else f" (first {found['first']:.2f} s, {found['MB']:.0f} MB)"
    return f"{tool} {found['ms']:.4g} ms{first}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suite", choices=["loops", "loop_programs", "loop_kernels", "matrices"])
    parser.add_argument("-k", default="", help="comma-separated workload substrings")
    parser.add_argument("--tools", default="eager,jit,jax")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each tool")
    parser.add_argument("--memory", type=float, default=2.5, help="GB for each tool")
    args = parser.parse_args()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # They pin BLAS to older kernels.
        os.environ.pop(name, None)
    has_jax = find_spec("jax") and find_spec(f"{args.suite}_in_jax")
    if not set(args.tools.split(",")) <= {"eager", "jit", "jax"}:
        parser.error("the tools are eager, jit and jax")
    tools = ["plain", *(tool for tool in args.tools.split(",") if tool != "jax" or has_jax)]
    names = [workload.__name__ for workload in import_module(args.suite).WORKLOADS]
    results, found = {}, {}
    for name in (name for name in names if any(part in name for part in args.k.split(","))):
        row = results[name] = {tool: in_own_process(measure, tool, name, args) for tool in tools}
        for heading, ratio in ratios(row).items():
            found.setdefault(heading, []).append(ratio)
        shown = [*map(cell, row, row.values()), *(f"{k} {v:.3g}" for k, v in ratios(row).items())]
        print(f"{name:20}" + " | ".join(shown), flush=True)
    means = (
        f"{k} {statistics.geometric_mean(v):.3g} ({len(v)} of {len(results)})"
        for k, v in found.items()
    )
    print("geometric means: " + "; ".join(means))
    if args.json:
        rows = {name: {"tools": row, "ratios": ratios(row)} for name, row in results.items()}
        args.json.write_text(json.dumps(rows, indent=2) + "\n")
    return any(cell["status"] != "ok" for row in results.values() for cell in row.values())


if __name__ == "__main__":
    sys.exit(main())

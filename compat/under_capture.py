"""Run NumPy's and SciPy's own tests plainly and under capture, and compare the outcomes.

    python compat/under_capture.py [-k EXPRESSION] [MODULE ...]

Each run is a pytest process with this file as a plugin. No value is tracked, so nothing may differ.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import FunctionType

import numpy as np
import pytest

# By package, the names after "test_". All are quick, and none opens a network connection.
DEFAULT = {
    "numpy.lib": "arraypad function_base index_tricks mixins polynomial recfunctions shape_base",
    "numpy.ma": "mrecords subclassing",
    "numpy.matrixlib": "defmatrix",
    "numpy.polynomial": "classes printing symbol",
    "scipy.interpolate": "pade rbf",
    "scipy.optimize": "linesearch minpack slsqp",
    "scipy.stats": "contingency entropy",
}
MODULES = [f"{p}.tests.test_{name}" for p, names in DEFAULT.items() for name in names.split()]

# Tests that have to differ, by their names without parameters, and why.
KNOWN = {}


def enter_everything(record):
    """Have capture rewrite the code that it leaves alone when no argument is tracked."""
    from npgrad.capture import call_hooks, entered_functions, rewrite
    from npgrad.core import registry

    real_callee, real_rewrite = call_hooks.callee, rewrite.rewrite

    def callee(f, *args):
        # Capture never enters these, so they get their hooks in place. NumPy still dispatches.
        function = f._implementation if type(f) is type(np.sum) else f
        if type(function) is FunctionType and (function is not f or f in registry.handlers):
            if entered_functions.owner(function) == "numerical":
                function.__code__ = entered_functions.rewritten(function.__code__)
        return real_callee(f, *args)

    def counted(code):
        try:
            result = real_rewrite(code)
        except RecursionError:
            raise  # Capture tries again.
        except Exception:
            record("unreadable", f"{code.co_filename}: {code.co_qualname}")
            raise
        record("rewritten", origin(code))
        return result

    assert call_hooks._sees_only_plain_data  # Renamed, it would come back into force unnoticed.
    call_hooks._sees_only_plain_data = lambda f, args: False
    call_hooks.callee, rewrite.rewrite = callee, counted


def origin(code):
    path = Path(code.co_filename)
    if path.name.startswith("test_"):
        return "tests"
    return next((part for part in path.parts[::-1] if part in ("numpy", "scipy")), "other")


class Plugin:
    """Writes a line for each event as it happens, so that a crash loses nothing."""

    def __init__(self, log, captured):
        self.log, self.captured = log, captured
        if captured:
            enter_everything(self.record)

    def record(self, *event):
        print(json.dumps(event), file=self.log, flush=True)

    def pytest_runtest_setup(self, item):
        self.test = f"{item.module.__name__}::{item.nodeid.partition('::')[2]}"
        np.random.seed(0)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        if self.captured:
            import npgrad

            test = npgrad.differentiable(item.obj)
            item.obj = lambda *args, **kwargs: test(*args, **kwargs)
        return (yield)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            outcome = f"x{'passed' if report.passed else 'failed'}"
            outcome = outcome if hasattr(report, "wasxfail") else report.outcome
            self.record("outcome", self.test, outcome, report.longreprtext if report.failed else "")

    def pytest_warning_recorded(self, warning_message, when):
        w = warning_message
        if when == "runtest" and w.category is not ResourceWarning:  # That one comes at any time.
            where = f"{Path(w.filename).name}:{w.lineno}"
            self.record("warning", self.test, f"{w.category.__name__} at {where}", "")


def pytest_addoption(parser):
    parser.addoption("--events")
    parser.addoption("--under-capture", action="store_true")


def pytest_configure(config):
    log = open(config.getoption("events"), "w")
    config.add_cleanup(log.close)
    config.pluginmanager.register(Plugin(log, config.getoption("under_capture")))


def run(modules, keywords, captured, noconftest):
    """The events of one pytest process."""
    here = Path(__file__).resolve().parent
    path = [str(here), str(here.parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, path)))}
    env |= {"PYTHONHASHSEED": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()  # So that no other configuration is found.
        command = [sys.executable, "-m", "pytest", "-p", "under_capture", "--events=events"]
        command += ["-c", "pytest.ini", "-q", "--tb=short", "--assert=plain", "-k", keywords]
        command += ["-m", "not slow and not xslow", "--pyargs", *modules]
        command += ["--under-capture"] * captured + ["--noconftest"] * noconftest
        done = subprocess.run(
            command, cwd=folder, env=os.environ | env, capture_output=True, text=True
        )
        if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            sys.exit(f"{done.stdout[-3000:]}{done.stderr}pytest ended with {done.returncode}")
        return [json.loads(line) for line in Path(folder, "events").read_text().splitlines()]


def outcomes(events):
    """For each test, how it ended and which warnings it let out."""
    found = {}
    for kind, test, *rest in events:
        if kind in ("outcome", "warning"):
            found.setdefault(test, set()).add(rest[0])
    return {test: ", ".join(sorted(parts)) for test, parts in found.items()}


def tally(items):
    counts = Counter(items)
    return f"{counts.total()} ({', '.join(f'{n} {name}' for name, n in counts.most_common())})"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modules", nargs="*", default=MODULES, help="importable test modules")
    parser.add_argument("-k", default="", help="select tests, as in pytest")
    parser.add_argument("-v", action="store_true", help="show the traceback of each difference")
    parser.add_argument(
        "--noconftest", action="store_true", help="skip conftest.py files, which need Hypothesis"
    )
    args = parser.parse_args(argv)
    plain, captured = (run(args.modules, args.k, on, args.noconftest) for on in (False, True))

    before, after = outcomes(plain), outcomes(captured)
    if not before:
        sys.exit("no test ran")
    tracebacks = {e[1]: e[3] for e in plain + captured if e[0] == "outcome" and e[3]}
    differing = [test for test in before | after if before.get(test) != after.get(test)]
    unexpected = 0
    for test in differing:
        reason = KNOWN.get(test.partition("[")[0])
        unexpected += reason is None
        print(f"{'known' if reason else 'DIFFERS'} {test}")
        print(f"    plain: {before.get(test)}; captured: {after.get(test)}")
        if reason or args.v:
            print(f"    {reason or tracebacks.get(test, '')}")
    unreadable = [e[1] for e in captured if e[0] == "unreadable"]
    for name in unreadable:
        print(f"NOT REWRITTEN {name}")
    rewritten = [e[1] for e in captured if e[0] == "rewritten"]
    for name, events in ("plain", plain), ("captured", captured):
        print(f"{name}: {tally(e[2] for e in events if e[0] == 'outcome')}")
    print(f"code objects rewritten: {tally(rewritten)}")
    print(f"differences: {unexpected} unexpected, {len(differing) - unexpected} known")
    return int(bool(unexpected or unreadable or not rewritten))


if __name__ == "__main__":
    sys.exit(main())

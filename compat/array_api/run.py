"""Run the official array-api-tests for npgrad and, beside it, for NumPy.

Options that are not listed here go to pytest. The exit status is 1 if npgrad fails a test that
expected_failures.txt does not list.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
MODULES = {"npgrad": "npgrad.array_api", "numpy": "numpy"}
NO_CHECKOUT = """\
Set ARRAY_API_TESTS to a checkout of array-api-tests, with its submodule. To get one:

    git clone https://github.com/data-apis/array-api-tests
    git -C array-api-tests checkout 55fcc60
    git -C array-api-tests submodule update --init
    pip install -r array-api-tests/requirements.txt
    export ARRAY_API_TESTS=$PWD/array-api-tests"""


def find_checkout():
    named = os.environ.get("ARRAY_API_TESTS")
    needed = ("array_api_tests/test_special_cases.py", "array-api/src/array_api_stubs/_2025_12")
    if not named or not all(Path(named, part).exists() for part in needed):
        sys.exit(NO_CHECKOUT)
    return Path(named).resolve()


def expected_failures():
    lines = (HERE / "expected_failures.txt").read_text(encoding="utf-8").splitlines()
    return {line for line in lines if line and not line.startswith("#")}


def run_suite(checkout, module, options):
    """The outcome of each test, by its id."""
    paths = [str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        environment = os.environ | {
            "ARRAY_API_TESTS_MODULE": module,
            "ARRAY_API_TESTS_VERSION": "2025.12",
            "HYPOTHESIS_STORAGE_DIRECTORY": scratch,  # No run replays the examples of another.
            "PYTHONPATH": os.pathsep.join(paths),
        }
        command = [sys.executable, "-m", "pytest", "-q", "--disable-deadline", "--disable-warnings"]
        command += ["-p", "no:cacheprovider", "-o", "testpaths=array_api_tests"]
        command += [f"--junitxml={report}", "-o", "junit_family=xunit1", *options]
        status = subprocess.run(command, cwd=checkout, env=environment).returncode
        if status not in (0, 1) or not report.exists():
            sys.exit(f"pytest could not run the suite for {module} (exit status {status})")
        return dict(map(outcome, ElementTree.parse(report).iter("testcase")))


def outcome(case):
    module, *classes = case.get("classname").removeprefix("array_api_tests.").split(".")
    name = "::".join([f"array_api_tests/{module}.py", *classes, case.get("name")])
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return name, "failed"
    return name, "skipped" if "skipped" in tags else "passed"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--max-examples", default="5", help="for each test (default: 5)")
    parser.add_argument("--only", choices=MODULES, help="run just one of the two")
    args, options = parser.parse_known_args()
    checkout = find_checkout()
    options = ["--max-examples", args.max_examples, "--tb=no", "-rN", *options]
    names = [args.only] if args.only else MODULES
    results = {name: run_suite(checkout, MODULES[name], options) for name in names}

    print(f"\n{'':8}{'tests':>8}{'passed':>8}{'failed':>8}{'skipped':>8}")
    for name, outcomes in results.items():
        counts = Counter(outcomes.values())
        cells = [len(outcomes), counts["passed"], counts["failed"], counts["skipped"]]
        print(f"{name:8}" + "".join(f"{cell:8}" for cell in cells))

    ours, expected = results.get("npgrad", {}), expected_failures()
    unexpected = [test for test in ours if ours[test] == "failed" and test not in expected]
    for test in unexpected:
        print(f"npgrad fails, unexpectedly: {test}")
    for test in sorted(expected):
        if ours.get(test) == "passed":
            print(f"npgrad passes an expected failure: {test}")
    return 1 if unexpected else 0


if __name__ == "__main__":
    sys.exit(main())

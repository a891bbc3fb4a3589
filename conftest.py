"""Keeps a run of the whole suite short, mainly by sampling the cases of the slowest tests."""

import os
from collections import Counter

# With a worker on each core, OpenBLAS's own threads would only spin and slow the others down.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run all cases of sampled tests")


def is_narrowed(config):
    """Return whether the command line asks for particular tests."""
    is_filtered = config.option.keyword or config.option.markexpr != "not gpu"
    names_paths = config.args_source is config.ArgsSource.ARGS
    return is_filtered or names_paths or config.getoption("lf", False)


def pytest_collection_modifyitems(config, items):
    """Of a test that is marked ``sampled(n)``, keep the first case and every n-th one after it."""
    if config.option.exhaustive or is_narrowed(config):
        return
    seen, kept, dropped = Counter(), [], []
    for item in items:
        mark, test = item.get_closest_marker("sampled"), item.nodeid.partition("[")[0]
        (dropped if mark and seen[test] % mark.args[0] else kept).append(item)
        seen[test] += 1
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept

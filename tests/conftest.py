import os

import pytest

from npgrad.compiler.ir import verify
from npgrad.device import registry

os.environ.setdefault("MPLBACKEND", "agg")  # The examples draw into files.
verify.ENABLED = True  # Every graph is checked, after tracing and after each pass.


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory):
    """Keep compiled kernels out of the user's cache, and the user's out of the tests."""
    folder = tmp_path_factory.mktemp("kernels")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NPGRAD_CACHE_DIR", str(folder))
        yield folder


def pytest_collection_modifyitems(items):
    try:
        registry.named("cuda")
    except RuntimeError as error:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=str(error)))

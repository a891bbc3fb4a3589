"""What a release has stored still loads, and what is stored now names only paths that last."""

import inspect
import pickle
import pkgutil
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import npgrad
from tests.core.stored import programs, store
from tests.device import standin

# Version 0.1.0 is commit 2a54796. ``store.py`` wrote its files, and they must never be remade.
RELEASES = [Path(__file__).parent / "stored" / "0.1.0"]
each_release = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)
PUBLIC = {
    "npgrad",
    "npgrad.device",
    "npgrad.distributed",
    "npgrad.nn",
    "npgrad.optim",
}


class Recording(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules |= {module} if module.startswith("npgrad") else set()
        return super().find_class(module, name)


def dumps_without_classes(stored):
    """A class that is itself stored goes by its file, as in a release, and its objects do not."""
    names = stored["public names"].items()
    functions = {name: obj for name, obj in names if not isinstance(obj, type)}
    return pickle.dumps(stored | {"public names": functions})


def check_objects(stored, folder):
    expected = np.load(folder / "expected.npz")
    for name, result in programs.use(stored).items():
        assert_allclose(result, expected[name], rtol=1e-5, err_msg=name, strict=True)
    assert all(pkgutil.resolve_name(name) is obj for name, obj in stored["public names"].items())


@each_release
def test_its_pickles(folder):
    reader = Recording((folder / "objects.pickle").read_bytes())
    check_objects(reader.load(), folder)
    assert "npgrad.values" in reader.modules


@each_release
def test_its_pickles_in_a_process_that_has_not_imported_npgrad(folder):
    script = "import pickle, sys; [__import__(m) for m in sys.argv[2:]]; "
    script += "print(pickle.load(open(sys.argv[1], 'rb'))['array'])"
    modules = (folder / "imported_by_cloudpickle.txt").read_text().split()
    assert "npgrad.backward" in modules
    command = [sys.executable, "-c", script, folder / "objects.pickle", *modules]
    output = subprocess.check_output(command, cwd=Path(npgrad.__file__).parents[1], text=True)
    assert output.strip() == "[1. 2.]"


@each_release
@pytest.mark.parametrize("name", programs.OPTIMISERS)
def test_its_state_dicts(folder, name):
    model, optimiser = programs.training(name)
    model.load_state_dict(np.load(folder / f"{name}-model.npz"))
    optimiser.load_state_dict(np.load(folder / f"{name}-state.npz"))
    expected = np.load(folder / "expected.npz")[name]
    assert_allclose(programs.advance(model, optimiser), expected, rtol=1e-4)


@each_release
def test_an_old_pickle_is_stored_again_under_public_names(folder):
    reader = Recording(
        dumps_without_classes(pickle.loads((folder / "objects.pickle").read_bytes()))
    )
    check_objects(reader.load(), folder)
    assert reader.modules <= PUBLIC


def test_new_pickles_name_only_public_modules():
    more = [programs.training(name) for name in programs.OPTIMISERS]
    more.append(npgrad.asarray([1.0], device=standin.NAME, requires_grad=True))
    reader = Recording(dumps_without_classes(store.objects() | {"more": more}))
    reader.load()
    assert reader.modules == PUBLIC


@pytest.mark.parametrize("name", programs.public_names())
def test_the_source_of_a_public_name_is_still_found(name):
    assert name.partition(":")[2] in inspect.getsource(pkgutil.resolve_name(name))

"""``data_parallel``, in threads and on worker processes on the loopback interface."""

import os
import signal
import sys
import threading
import time
import traceback

import cloudpickle
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize

import npgrad
from npgrad import nn, optim, value_and_grad
from npgrad.distributed import _workers, data_parallel

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)), RNG.normal(size=40)
SHARDS = list(zip(np.array_split(X, 4), np.array_split(Y, 4), strict=True))
W = np.array([0.1, -0.2, 0.3])


def squares(w, x, y):
    return np.sum((x @ w - y) ** 2)


class ConvNet(nn.Module):
    def __init__(self):
        self.conv, self.out = nn.Conv2d(1, 4, 3, padding=1, rng=0), nn.Linear(64, 10, rng=1)

    def forward(self, x):
        return self.out(nn.max_pool2d(np.maximum(self.conv(x), 0), 2).reshape(len(x), -1))


@pytest.fixture(scope="module")
def cluster():
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import tests.
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        Client(local) as client,
    ):
        yield client


@pytest.fixture(params=["threads", "cluster"])
def client(request):
    return request.getfixturevalue("cluster") if request.param == "cluster" else None


def test_a_batch_split_in_four_gives_the_gradient_of_the_whole(client):
    def loss(model, x, labels):
        return nn.cross_entropy(model(x), labels, reduction="sum")

    model, images, labels = ConvNet(), RNG.normal(size=(30, 1, 8, 8)), RNG.integers(10, size=30)
    shards = list(zip(np.array_split(images, 4), np.array_split(labels, 4), strict=True))
    f, opt = data_parallel(loss, shards, client), optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        (value, gradient), want = f(model), value_and_grad(loss)(model, images, labels)
        assert value == pytest.approx(want[0].item(), rel=1e-12)
        assert_allclose(nn.ravel(gradient)[0], nn.ravel(want[1])[0], atol=1e-12)
        opt.step(gradient)


def test_dask_arrays_and_scipy(client):
    f = data_parallel(squares, (da.from_array(X, (15, 2)), da.from_array(Y, 7)), client)
    assert_allclose(minimize(f, np.zeros(3), jac=True).x, np.linalg.lstsq(X, Y)[0], atol=1e-6)


def test_nested_parameters(client):
    def loss(p, x, y):
        return squares(p["w"] * p["scale"], x, y)

    params = {"w": W.astype("f4"), "scale": 2.0, "name": "fit"}
    got, want = data_parallel(loss, SHARDS, client)(params)[1], npgrad.grad(loss)(params, X, Y)
    assert [type(x) for x in got.values()] == [type(x) for x in want.values()]
    assert got["w"].dtype == np.float32
    assert_allclose([*got["w"], got["scale"]], [*want["w"], want["scale"]], rtol=1e-5)


def test_further_arguments_and_closed_over_values_may_change(client):
    settings = {"penalty": 0.0}
    f = data_parallel(lambda w, x, y, c: c * squares(w, x, y) + settings["penalty"], SHARDS, client)
    for c, settings["penalty"] in (1.0, 0.0), (2.0, 0.0), (2.0, 5.0):
        assert f(W, c)[0] == pytest.approx(c * squares(W, X, Y) + 4 * settings["penalty"])
    with pytest.raises(ValueError, match="read-only"):
        data_parallel(lambda w, x, y: squares(w, x.__imul__(2), y), SHARDS, client)(W)


def test_errors_and_warnings_reach_the_caller(client):
    def faulty(w, x, y):
        return squares(w, x[:, :2], y)

    with pytest.raises(ValueError, match="matmul") as caught:
        data_parallel(faulty, SHARDS, client)(W)
    assert "in faulty" in "".join(traceback.format_exception(caught.value))
    with pytest.warns(npgrad.GradientWarning, match="np.sqrt"):
        data_parallel(lambda w, x, y: np.sqrt(w * 0).sum(), SHARDS, client)(W)


def test_shards_stay_and_each_worker_compiles_once(cluster):
    def report(dask_worker):
        residents = [x for x in dask_worker.data.values() if type(x).__name__ == "Resident"]
        mine = [r._latest[1]._compiled.stats() for r in residents if b"counted" in r._loss]
        return mine, dask_worker.state.transfer_incoming_count_total

    def counted(w, x, y):
        return squares(w, x, y)

    f = data_parallel(counted, SHARDS, cluster)
    f(W)
    before = cluster.run(report)
    for step in range(5):
        f(W + step)
    for worker, ([stats], transfers) in cluster.run(report).items():
        assert (stats.traces, stats.replays, transfers) == (1, 12, before[worker][1])


@pytest.mark.parametrize("during_a_step", [False, True])
@pytest.mark.parametrize("shards", [SHARDS, (da.from_array(X, 10), da.from_array(Y, 10))])
def test_killing_a_worker_changes_nothing(cluster, shards, during_a_step):
    slow = npgrad.primitive(lambda w: time.sleep(0.1) or w).defvjp(lambda g, out, w: g)
    cluster.wait_for_workers(2)
    f = data_parallel(lambda w, x, y: np.exp(squares(slow(w), x, y) / 9), shards, cluster)
    want, victim = f(W), min(cluster.run(os.getpid).values())
    killer = threading.Timer(0.1 * during_a_step, os.kill, (victim, signal.SIGKILL))
    killer.start()
    if not during_a_step:
        killer.join()
    for value, gradient in f(W), f(W):
        assert value == want[0]
        assert_array_equal(gradient, want[1])
    assert victim not in cluster.run(os.getpid).values()


@pytest.mark.parametrize("shards", [[], (X, Y), [X], (da.ones(3), da.ones(4))])
def test_bad_shards(shards):
    with pytest.raises((TypeError, ValueError), match="tuple of arrays|same rows"):
        data_parallel(squares, shards)


def test_its_gradient_is_not_differentiated_in_silence():
    with pytest.raises(npgrad.NonDifferentiableError, match="data_parallel"):
        npgrad.grad(lambda w: data_parallel(squares, SHARDS)(w)[0])(W)


@pytest.fixture
def empty_cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with LocalCluster(n_workers=0, processes=False, protocol="tcp", **options) as local:
        yield local


@pytest.mark.parametrize("shards", [SHARDS, (da.from_array(X, 10), da.from_array(Y, 10))])
def test_an_adaptive_cluster_is_made_to_start_a_worker(empty_cluster, shards):
    empty_cluster.adapt(minimum=0, maximum=1, interval="50ms")
    with Client(empty_cluster, set_as_default=False) as client:
        f = data_parallel(squares, shards, client)
        for _ in range(2):
            assert f(W)[0] == pytest.approx(squares(W, X, Y))
            empty_cluster.scale(0)
            time.sleep(0.2)


@pytest.mark.parametrize("adapts", [False, True])
def test_a_cluster_that_will_get_no_worker_is_an_error(empty_cluster, adapts, monkeypatch):
    monkeypatch.setattr(_workers, "HOPELESS_SECONDS", 0.2)
    if adapts:
        empty_cluster.adapt(maximum=0)
    with Client(empty_cluster, set_as_default=False) as client:
        with pytest.raises(RuntimeError, match=r"cluster.scale\(n\)"):
            data_parallel(squares, SHARDS, client)


def test_a_long_wait_for_a_worker_is_explained(empty_cluster, monkeypatch):
    monkeypatch.setattr(_workers, "QUIET_SECONDS", 0.1)
    with Client(empty_cluster.scheduler_address, set_as_default=False) as client:
        threading.Timer(0.7, empty_cluster.scale, [1]).start()
        with pytest.warns(RuntimeWarning, match="no worker yet"):
            f = data_parallel(squares, SHARDS, client)
        assert f(W)[0] == pytest.approx(squares(W, X, Y))

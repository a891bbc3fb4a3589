"""Long loops in which something ordinary but awkward happens late, or only rarely."""

import collections
import copy
import functools
import math
import os
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import npgrad
from npgrad.compiler.ir import verify

pytestmark = [
    pytest.mark.filterwarnings("ignore:jit :RuntimeWarning"),
    pytest.mark.filterwarnings("error::npgrad.GradientWarning"),
]
N = 600
DT = 1 / N
DATA = np.sin(0.37 * np.arange(1500)) + 0.3 * np.cos(0.011 * np.arange(1500))
# A clock that gains x[0] * DT a step passes 0.5 near step 330, near step 425, and never.
POINTS = ([0.913, 0.41, -0.33], [0.707, -0.52, 0.64], [0.431, 0.77, 0.29])
GAIN = 1.0
EVENTS = 0


def differences(f, x, h=2e-6):
    x = np.array(x, dtype=float)
    return np.stack([(f(x + e) - f(x - e)) / (2 * h) for e in h * np.eye(x.size)], axis=-1)


def complex_step(f, x):
    return np.stack([f(x + e).imag / 1e-30 for e in 1e-30j * np.eye(len(x))], axis=-1)


def assert_close(got, want, rtol=1e-6):
    assert np.shape(got) == np.shape(want)
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol / 10 * np.max(np.abs(want)))


def assert_same(got, want):
    if isinstance(want, dict):
        assert_same(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        assert len(got) == len(want)
        for one, other in zip(got, want, strict=True):
            assert_same(one, other)
    elif want is None or isinstance(want, int | str):
        assert got == want
    else:
        np.testing.assert_allclose(np.asarray(got), want, rtol=1e-9, atol=1e-12, strict=True)


@pytest.fixture(autouse=True)
def compile_early(monkeypatch):
    """Some of these loops stay in Python, and their unrolled graphs are too long to verify."""
    monkeypatch.setenv("NPGRAD_LOOP_WARMUP", "2")
    monkeypatch.setattr(verify, "ENABLED", False)


@pytest.fixture(params=["eager", "jit"])
def mode(request):
    return npgrad.jit if request.param == "jit" else lambda f: f


@pytest.fixture
def check(mode):
    """Return a function that compares `f` with its plain run at each point, then the first again.

    `f` returns a loss, or a pair of a loss and other results. `reset` runs before every call,
    and `observe` returns the side effects after it. `gradient` takes the place of finite
    differences. Checking the same `f` again uses the same transformed function.
    """

    @functools.cache
    def transformed(f, has_aux):
        return mode(npgrad.value_and_grad(f, has_aux=has_aux))

    def check(f, *points, args=(), gradient=None, rtol=1e-6, reset=tuple, observe=tuple):
        def run(g, x):
            reset()
            return g(x, *args)

        def loss(x):
            result = run(f, x)
            return result[0] if isinstance(result, tuple) else result

        points = points or POINTS
        for point in map(np.array, (*points, points[0])):
            want, effects = run(f, point.copy()), copy.deepcopy(observe())
            slope = gradient(point) if gradient else differences(loss, point)
            x = point.copy()
            got, got_slope = run(transformed(f, isinstance(want, tuple)), x)
            assert_same(got, want)
            assert_same(observe(), effects)
            assert_close(got_slope, slope, rtol)
            assert got_slope.dtype == point.dtype
            assert np.array_equal(x, point)

    return check


def step(s, x, i):
    return s + DT * (x[0] + x[1] * np.sin(s) + x[2] * DATA[i])


def is_late(x, i):
    return x[0] * i * DT > 0.5


def test_variable_assigned_only_on_a_rare_path(check):
    def f(x):
        s, kick = 0.1, 1.0
        for i in range(N):
            if is_late(x, i) and i % 97 == 0:
                kick = s * x[1]
            s += DT * (kick + x[2] * np.cos(s))
        return s + kick

    check(f)


def test_variable_first_bound_late_or_never(check):
    def f(x):
        s = 0.1
        for i in range(N):
            s = step(s, x, i)
            if is_late(x, i) and DATA[i] > 0.7:
                peak = s * s
        try:
            return s + peak
        except UnboundLocalError:
            return -s

    check(f)


def test_loop_variable_and_temporaries_are_read_after_the_loop(check):
    def f(x):
        s = 0.1
        for i, d in enumerate(DATA[:N]):
            before = s
            rate = x[0] + x[1] * np.sin(s) + x[2] * d
            s = s + DT * rate
            if is_late(x, i):
                break
        return s + 100 * (s - before) + rate * d + i * DT * x[2], (i, d)

    check(f)


def test_break_between_two_writes_skips_the_else(check):
    def f(x):
        first, second, s = np.zeros(N), np.zeros(N), 0.1
        for i in range(N):
            first[i] = s = step(s, x, i)
            if is_late(x, i):
                break
            second[i] = s * s
        else:
            second *= x[1]
        return first.mean() + second.mean(), (first, second)

    check(f)


def test_continue_keeps_the_writes_before_it(check):
    def f(x):
        s, sums, kept = 0.1, np.zeros(2), 0
        for i in range(N):
            s = step(s, x, i)
            sums[0] += s
            if is_late(x, i) and i % 7 == 3:
                continue
            sums[1] += s * s
            kept += 1
        return sums[0] * DT + sums[1] / kept, kept

    check(f)


def test_return_from_an_inner_loop_after_some_writes(check):
    def fill(out, x):
        for i in range(1, N):
            for j in range(2):
                out[i, j] = out[i - 1, j] + DT * (x[0] + j * x[1] * out[i, 0])
                if j == 0 and out[i, j] > 0.5:
                    return i
        return -1

    def f(x):
        out = np.zeros((N, 2))
        stop = fill(out, x)
        return np.mean(out**2) + x[2] * out[stop].sum(), stop

    check(f)


def test_index_error_caught_outside_leaves_the_partial_state(check):
    def f(x):
        table, s, total, j = DATA[: N + 10].copy(), 0.1, 0.0, 0
        try:
            for i in range(N):
                s = step(s, x, i)
                j += 3 if is_late(x, i) else 1
                total += s * table[j]
        except IndexError:
            total *= 2
        return s + total, (i, j)

    check(f)


def test_python_float_division_by_zero_caught_inside(check):
    gaps = [0.0 if i in (300, 301, 555) else 1.0 + i % 3 for i in range(N)]

    def f(x):
        a, b, c = x.tolist()
        s, misses = 0.1, 0
        for gap in gaps:
            try:
                s += DT * c
                s += DT * (a + b * math.sin(s)) / gap
            except ZeroDivisionError:
                misses += 1
                s *= b
        return s, misses

    check(f)


def test_math_domain_error_ends_the_loop(check):
    def f(x):
        room, total, steps = 0.5, 0.0, 0
        try:
            while steps < N:
                steps += 1
                room -= DT * x[0]
                total += DT * x[1] * room**2 * math.log(room)
        except ValueError:
            total += 10 * room * x[2]
        return total + x[2] ** 2, steps

    check(f)


def test_raise_in_a_callee_carries_a_value_through_finally(check):
    class Tripped(Exception):
        pass

    def advance(s, x, i):
        if is_late(x, i) and i % 50 == 0:
            raise Tripped(s * x[1])
        return step(s, x, i)

    def f(x):
        s, total = 0.1, 0.0
        for i in range(N):
            try:
                s = advance(s, x, i)
            except Tripped as trip:
                s = trip.args[0]
            finally:
                total += DT * s
        return total

    check(f)


def test_exception_that_leaves_the_transform_leaves_true_values_in_a_buffer(mode):
    buffer = np.zeros(N)

    def f(x):
        s = 0.1
        for i in range(N):
            buffer[i] = s = step(s, x, i)
            if is_late(x, i):
                raise RuntimeError(f"stopped at {i}")
        return s

    def outcome(g, point):
        buffer[:] = 0
        with pytest.raises(RuntimeError, match="stopped at") as caught:
            g(np.array(point))
        return str(caught.value), buffer.copy()

    fast = mode(npgrad.value_and_grad(f))
    for point in POINTS[:2]:
        assert_same(outcome(fast, point), outcome(f, point))


def test_errstate_raises_at_a_late_division(check):
    weights = 2 + DATA[:N]
    weights[[350, 500]] = 0.0

    def f(x):
        s, total = 0.1, 0.0
        with np.errstate(divide="raise"):
            try:
                for i in range(N):
                    s = step(s, x, i)
                    total += DT * s / weights[i]
            except FloatingPointError:
                total *= s
        return total, i

    check(f)


def test_index_turns_negative_and_wraps(check):
    def f(x):
        ring, start = np.linspace(0.0, 1.0, 700), int(300 / x[0])
        for i in range(N):
            k = start - i
            ring[k] += 0.5 * np.sin(ring[k + 1]) * x[1] + x[2] * x[0]
        return ring @ DATA[:700] + ring[-1], ring

    check(f)


def test_python_int_outgrows_int64(check):
    def f(x):
        n, s = 1, 0.1
        for i in range(N):
            n = n + n // 8 + 1
            s += DT * (x[0] * (n % 7) + x[1] * np.sin(s) + x[2] * is_late(x, i))
        return s, n

    check(f)


def test_floor_division_and_modulo_once_the_operands_turn_negative(check):
    def f(x):
        k, phase, total = 310, 0.5, 0.0
        for _ in range(N):
            k -= 1
            phase -= DT * x[0]
            total += x[1] * (k // 7) * DT + x[2] * (k % 5) + k % -3 * (phase % 0.1237)
        return total * DT + phase // 0.07

    check(f)


def test_int_accumulator_turns_float(check):
    def f(x):
        total = 0
        for i in range(N):
            total += x[1] * DATA[i] + x[0] if is_late(x, i) and i % 11 == 0 else i % 2
        return DT * total * x[2], isinstance(total, int)

    check(f)


def test_float32_carry_rounds_at_every_step(check):
    data = (2 + DATA[:N]).astype(np.float32)

    def f(x):
        total = np.float32(1000)
        for d in data:
            total = total + x[0] * d + x[1] * 0.1
        return total

    points = np.array(POINTS, dtype=np.float32)
    check(f, *points, gradient=lambda x: [data.sum(dtype=float), 0.1 * N, 0.0], rtol=1e-4)


def test_carry_turns_complex(check):
    def f(x):
        z = 1.0
        for i in range(N):
            z = z + DT * (x[1] * z + x[2])
            if is_late(x, i) and i % 100 == 0:
                z = z * np.exp(1j * x[0])
        return np.real(z) + 2 * np.imag(z), z

    check(f)


def test_carry_changes_shape_by_broadcasting(check):
    def f(x):
        s = 0.1
        for i in range(N):
            s = step(s, x, i)
            if is_late(x, i) and np.ndim(s) == 0:
                s = s * x
        return np.sum(s**2), s

    check(f)


def test_two_names_become_one_array(check):
    def f(x):
        a, b = np.ones(3), np.full(3, 0.5)
        for i in range(N):
            a += DT * x * b
            b *= 1 - DT * x[1]
            if is_late(x, i):
                b = a
        return a @ b, a is b

    check(f)


def test_swapped_buffers_miss_one_swap(check):
    def f(x):
        first = old = np.linspace(0.0, 1.0, 6) ** 2
        new = np.full(6, 0.2)
        for i in range(N):
            new[1:-1] = old[1:-1] + DT * (x[0] * (old[2:] - old[:-2]) + x[1])
            if i != 401 or not is_late(x, i):
                old, new = new, old
        return old @ DATA[:6] + x[2] * first.sum(), (old is first, new)

    check(f)


def test_overlapping_shift_changes_direction(check):
    def f(x):
        line, total = np.zeros(5), 0.0
        for i in range(N):
            if is_late(x, i):
                line[:-1] += 0.5 * line[1:]
            else:
                line[1:] = line[:-1]
            line[0] = x[1] * DATA[i] + x[0]
            line[2:] *= 0.9 * x[2]
            total += DT * line[-1] * line[1]
        return total, line

    check(f)


def test_row_view_kept_from_an_earlier_iteration_is_written_later(check):
    def f(x):
        path = np.ones((N, 3))
        kept = path[0]
        for i in range(1, N):
            row = path[i]
            row[:] = path[i - 1] + DT * x * np.cos(path[i // 2])
            if i == 200:
                kept = row
            if is_late(x, i):
                kept += 0.01 * row
        return np.mean(path**2) + kept.sum()

    check(f)


def test_appended_array_is_then_changed_in_place(check):
    def f(x):
        u, frames = np.ones(3), []
        for i in range(N):
            frames.append(u)
            if is_late(x, i) and i % 40 < 3:
                u += 0.1 * x
            else:
                u = u + DT * x * np.sin(u)
        return np.mean(np.array(frames) ** 2), frames[399] is frames[401]

    check(f)


def test_history_is_read_from_its_end_and_by_its_length(check):
    def f(x):
        history = [0.1]
        for i in range(N):
            lag = 320 if is_late(x, i) else 1
            drift = x[1] * np.cos(history[-lag]) + x[2] * history[len(history) // 2]
            history.append(history[-1] + DT * (x[0] + drift))
        return sum(history) / len(history), history

    check(f)


def test_deque_starts_to_drop_items_late(check):
    def f(x):
        window, s = collections.deque(maxlen=350), 0.1
        for i in range(N):
            window.append(s)
            s += DT * (x[0] + x[1] * window[0] + x[2] * len(window) * DT)
            if is_late(x, i) and i % 150 == 0:
                window.rotate(7)
        return s + DT * sum(window), list(window)

    check(f)


def test_dict_keyed_by_the_index(check):
    def f(x):
        memo = {0: 0.1}
        for i in range(1, N):
            memo[i] = step(memo[i - 1], x, i) + DT * memo.get(i - 300, 0.0)
            if is_late(x, i) and i % 10 == 0:
                del memo[i - 250]
        return DT * sum(memo.values()), memo

    check(f)


def test_counters_in_a_global_a_class_a_cell_and_a_default_argument(check):
    class Sensor:
        reads = 0

    alarms = 0
    seen = {"high": 0}

    def note(x, i, seen=seen):
        global EVENTS
        nonlocal alarms
        Sensor.reads += 1
        if is_late(x, i):
            EVENTS += 1
            alarms += i % 9 == 0
            seen["high"] += int(DATA[i] > 1)

    def f(x):
        s = 0.1
        for i in range(N):
            note(x, i)
            s = step(s, x, i) + DT**2 * s * (Sensor.reads - EVENTS + alarms * seen["high"])
        return s

    def reset():
        global EVENTS
        nonlocal alarms
        EVENTS = Sensor.reads = alarms = seen["high"] = 0

    check(f, reset=reset, observe=lambda: (EVENTS, Sensor.reads, alarms, seen))


def test_constant_parameter_of_an_object_is_changed_late_by_the_loop(check):
    class Spring:
        stiffness = 2.0

        def force(self, position):
            return -self.stiffness * position

    def f(x):
        spring, position, speed = Spring(), x[1], x[2]
        for i in range(N):
            speed += DT * spring.force(position)
            position += DT * speed
            if is_late(x, i) and i % 100 == 0:
                spring.stiffness *= x[0] + position
        return position + speed, vars(spring)

    check(f)


def test_function_chosen_from_a_list(check):
    laws = [np.sin] * 310 + [np.sin, np.tanh, math.cos, lambda s: s * s, abs] * 58

    def f(x):
        s = 0.1
        for i in range(N):
            s += DT * (x[0] + x[1] * laws[i](s) + x[2] * laws[-1 if is_late(x, i) else 0](s))
        return s

    check(f)


def test_list_with_none_strings_and_ints_among_its_floats(check):
    items = DATA[:N].tolist()
    items[300], items[350], items[420], items[500], items[501] = None, "0.25", 3, True, "reset"

    def f(x):
        s, used = 0.1, 0
        for item in items:
            if item is None:
                continue
            if item == "reset":
                s *= x[2]
                continue
            s += DT * (x[0] * float(item) + x[1] * np.cos(s) + 50 * isinstance(item, int) * s)
            used += 1
        return s, used

    check(f)


def test_list_grows_while_it_is_iterated(check):
    def f(x):
        work, s = DATA[:N].tolist(), 0.1
        for i, item in enumerate(work):
            s += DT * (x[0] * item + x[1] * np.cos(s))
            if is_late(x, i) and i % 10 == 0 and i < N:
                work.append(s * x[2])
        return s * x[2], len(work)

    check(f)


def test_array_is_written_ahead_of_its_iterator(check):
    def f(x):
        values, total = DATA[:N].copy(), 0.0
        for i, value in enumerate(values):
            total += DT * (value + x[2]) ** 2
            if is_late(x, i) and i + 1 < N:
                values[i + 1] += x[1] * value + x[0]
        return total

    check(f)


def test_shared_iterator_is_advanced_in_the_body_and_drained_afterwards(check):
    def f(x):
        stream, s = iter(DATA[:800].tolist()), 0.1
        for d, i in zip(stream, range(N), strict=False):
            s += DT * (x[0] * d + x[1] * np.cos(s))
            if is_late(x, i) and i % 13 == 0:
                s += DT * x[2] * next(stream)
        rest = list(stream)
        return s + x[2] * rest[0], len(rest)

    check(f)


def test_generator_reads_what_its_consumer_changes(check):
    def ticks(clock):
        while clock.now < 1:
            clock.ticks += 1
            clock.now += clock.dt
            yield clock.now

    def f(x):
        clock, s = types.SimpleNamespace(now=0.0, dt=0.00171, ticks=0), 0.1
        for now in ticks(clock):
            s += clock.dt * (x[1] * np.cos(s) + x[2] * now)
            if x[0] * now > 0.5:
                clock.dt = 0.001 * x[0]
        return s, vars(clock)

    check(f)


def test_closures_see_the_last_value_of_the_loop_variable(check):
    def f(x):
        s, bound, free = 0.1, [], []
        for i in range(N):
            s = step(s, x, i)
            bound.append(lambda s=s, i=i: s * i)
            free.append(lambda: s * i)  # noqa: B023
            if is_late(x, i):
                s += DT**2 * free[0]()
        return DT**2 * sum(g() for g in bound) + DT * free[5]()

    check(f)


def test_print_every_hundredth_step(check, capsys):
    def f(x):
        s = 0.1
        for i in range(N):
            s = step(s, x, i)
            if i % 100 == 99:
                print(f"step {i}: {s:.6f}", "late" if is_late(x, i) else "early")
        return s

    check(f, reset=capsys.readouterr, observe=lambda: capsys.readouterr().out)


def test_scalar_and_conditional_draws_follow_the_plain_stream(check):
    rng = np.random.default_rng(7)
    start = rng.bit_generator.state

    def f(x):
        s = 0.1
        for i in range(N):
            s += DT * x[1] * np.cos(s) + 0.02 * x[2] * rng.normal()
            if is_late(x, i) and rng.random() < 0.1:
                s += 0.01 * x[0] * rng.integers(1, 4)
        return s

    def reset():
        rng.bit_generator.state = start

    check(f, reset=reset, observe=lambda: rng.bit_generator.state)


def test_primitive_runs_once_for_each_call_even_if_its_result_is_unused(check):
    calls = []

    @npgrad.primitive
    def wave(s):
        calls.append(float(s))
        return np.sin(s)

    wave.defvjp(lambda g, out, s: g * np.cos(s))

    def f(x):
        s = x[2]
        for i in range(N):
            push = wave(s)
            s = s + DT * (x[0] + x[1] * push if i < 450 else x[0])
            if i >= 300 and i % 50 == 0:
                s = s + 0.1 * wave(2 * s)
        return s

    check(f, reset=calls.clear, observe=lambda: calls)


def test_inner_loop_makes_no_trips_until_late(check):
    def f(x):
        s, j, trips = 0.1, -1, 0
        for i in range(N):
            for j in range(int(x[0] * i / 300) * (i % 4)):
                s += DT * x[1] * np.cos(s + j)
                trips += 1
            s += DT * x[2] * j
        return s * x[0], (j, trips)

    check(f)


def test_growing_slices_from_length_zero(check):
    def f(x):
        y = np.zeros(N)
        for t in range(N):
            start = t - 1 if is_late(x, t) and t % 60 == 0 else 0
            y[t] = x[0] + x[1] * DT * y[start:t].sum() + x[2] * DT * (y[:t] @ DATA[:t][::-1])
        return np.mean(y**2)

    check(f)


def test_while_until_convergence(check):
    def f(x):
        root, change, steps = 1.0, 1.0, 0
        while abs(change) > 1e-5:
            change = 0.01 * (2 + x[0] + x[1] * np.sin(root) + x[2] - root)
            root += change
            steps += 1
        return root + 1000 * change, steps

    check(f)


def test_where_guards_nan_and_inf_that_appear_late(check):
    counts = 2 + DATA[:N]
    counts[[320, 477]] = 0.0

    def f(x):
        total, level = 0.0, np.array([0.5, 2.0])
        with np.errstate(all="ignore"):
            for i in range(N):
                level = level - DT * x[0]
                total += x[1] * np.sum(np.where(level > 0.05, np.sqrt(level), x[2]))
                total += np.where(counts[i] > 0, x[2] / counts[i], 0.0)
        return total * DT

    check(f)


def test_infinite_slope_warns_at_a_line_inside_the_loop(mode):
    floor = np.ones(N)
    floor[450] = 0.0

    def f(x):
        total = 0.0
        for i in range(N):
            total += x[1] * DATA[i]
            total += np.sqrt(x[0] + floor[i])
        return total

    place = rf"{re.escape(os.path.basename(__file__))}\D+{f.__code__.co_firstlineno + 4}\b"
    fast = mode(npgrad.value_and_grad(f))
    for first in (0.5, 0.0, 0.25, 0.0):
        x = np.array([first, 2.0])
        if first:
            assert_close(fast(x)[1], differences(f, x))
            continue
        with pytest.warns(npgrad.GradientWarning, match=place):
            value, slope = fast(x)
        assert_same(value, f(x))
        assert_same(slope, np.array([np.inf, DATA[:N].sum()]))


def test_late_ties_in_maximum_and_max_are_shared_evenly(check):
    ramp = np.minimum(np.arange(N) - 300.0, 0) + np.maximum(np.arange(N) - 450.0, 0)

    def f(x):
        total = 0.0
        for r in ramp:
            total += np.maximum(x[0] + r, x[1]) + 3 * np.max(np.array([x[2] + r, -999.0, x[1]]))
        return total * DT

    check(f, [0.5, 0.5, 0.5], [0.5, 0.5, 0.75], [0.25, 0.5, 1.5])


def bounce(x):
    height, speed = 0.5 + 0 * x[0], -x[0]
    for _ in range(N):
        speed = speed + DT * 0.1 * x[1] * np.sin(height)
        height = height + DT * speed
        if height.real < 0:
            height, speed = -height, -speed * np.cos(x[2])
    return np.array([height * speed, speed**2 + x[2] * height])


def test_hvp_through_a_late_branch(mode):
    def f(x):
        return np.sum(bounce(x))

    fast, v = mode(npgrad.hvp(f)), np.array([1.0, -2.0, 0.5])
    for x in map(np.array, POINTS):
        assert_close(fast(x, v), differences(lambda y: complex_step(f, y), x) @ v)


def test_jvp_through_a_late_branch(mode):
    fast, v = mode(lambda x, v: npgrad.jvp(bounce, (x,), (v,))), np.array([1.0, -2.0, 0.5])
    for x in map(np.array, POINTS):
        value, tangent = fast(x, v)
        assert_same(value, bounce(x))
        assert_close(tangent, complex_step(bounce, x) @ v, 1e-9)


def test_same_loop_after_a_global_a_cell_and_its_data_change(check, monkeypatch):
    data, law = DATA[:N].copy(), np.sin

    def f(x):
        s = 0.1
        for i in range(N):
            s += DT * (GAIN * x[0] + x[1] * law(s) + x[2] * data[i])
        return s

    check(f, POINTS[0])
    monkeypatch.setitem(globals(), "GAIN", -2.5)
    check(f, POINTS[0])
    law = np.cos
    check(f, POINTS[0])
    data[400] = 50.0
    check(f, POINTS[1])


def test_same_loop_with_other_lengths_dtypes_and_strides(check):
    def f(x, data):
        s = x[2]
        for i in range(len(data)):
            s = s + DT * (x[0] * (data[i] * data[i]) + x[1] * np.cos(s))
        return s

    wraps = (7 * np.arange(N) % 40).astype(np.uint8)
    for data in (DATA[:N], DATA[:400], DATA[::-3], DATA[:1], DATA[:0], wraps, DATA[:N] > 0):
        with np.errstate(over="ignore"):
            check(f, POINTS[0], args=(data,))


def test_recursion_enters_the_same_loop_from_a_late_iteration(check):
    def walk(x, s, depth):
        for i in range(450):
            s = step(s, x, i)
            if i == 400 and depth and is_late(x, i):
                s = s + 0.5 * walk(x, s * x[1], depth - 1) + DT * i
        return s

    check(lambda x: walk(x, 0.1, 2))


def test_two_threads_in_the_same_loop(mode):
    def f(x):
        s, path = 0.1, np.zeros(N)
        for i in range(N):
            s = step(s, x, i)
            path[i] = s * x[1] if is_late(x, i) else s
        return np.mean(path**2)

    fast, barrier = mode(npgrad.value_and_grad(f)), threading.Barrier(2, timeout=120)

    def work(x):
        barrier.wait()
        return [fast(x) for _ in range(3)]

    points = [np.array(POINTS[0]), np.array(POINTS[2])]
    with ThreadPoolExecutor(2) as pool:
        for x, results in zip(points, pool.map(work, points), strict=True):
            for value, slope in results:
                assert_same(value, f(x))
                assert_close(slope, differences(f, x))

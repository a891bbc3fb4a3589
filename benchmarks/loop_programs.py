"""Loop programs from many fields, each written in another habit.

Each function builds ``(loss, starting point)``. The programs are written as their fields write
them, not to suit the compiler.
"""

import heapq
import itertools
import math
from collections import defaultdict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats


def epidemic():
    """A state in a dict, rebuilt by a comprehension, and a history of dicts."""

    def loss(p):
        params = dict(zip(["beta", "sigma", "gamma", "waning"], p, strict=True))
        state = {"S": 0.99, "E": 0.005, "I": 0.005, "R": 0.0}
        history, dt = [], 0.1
        for step in range(8_000):
            beta = params["beta"] * (1 + 0.2 * np.cos(2 * np.pi * step * dt / 365))
            infections = beta * state["S"] * state["I"]
            change = {
                "S": params["waning"] * state["R"] - infections,
                "E": infections - params["sigma"] * state["E"],
                "I": params["sigma"] * state["E"] - params["gamma"] * state["I"],
                "R": params["gamma"] * state["I"] - params["waning"] * state["R"],
            }
            state = {name: value + dt * change[name] for name, value in state.items()}
            history.append(state)
        return sum((row["I"] - 0.02) ** 2 for row in history)

    return loss, np.array([0.4, 0.2, 0.1, 0.01])


def heston():
    """Random draws in each step, on a vector of paths."""

    def loss(p):
        kappa, theta, xi, rho = p
        rng = np.random.default_rng(1)
        paths, dt = 100, 1 / 1_000
        price, variance = np.full(paths, 100.0), np.full(paths, 0.04)
        for _ in range(1_000):
            z1 = rng.standard_normal(paths)
            z2 = rho * z1 + np.sqrt(1 - rho**2) * rng.standard_normal(paths)
            price *= np.exp((0.02 - variance / 2) * dt + np.sqrt(variance * dt) * z1)
            variance += kappa * (theta - variance) * dt + xi * np.sqrt(variance * dt) * z2
            variance = np.maximum(variance, 1e-8)
        return np.exp(-0.02) * np.maximum(price - 100, 0).mean()

    return loss, np.array([2.0, 0.05, 0.2, -0.6])


def implied_volatility():
    """Rows of a DataFrame, a string mode, scipy.stats and an early return from Newton's method."""
    quotes = pd.DataFrame(
        {
            "strike": np.linspace(90, 110, 100),
            "expiry": np.linspace(0.5, 2, 100),
            "kind": ["call", "put"] * 50,
            "price": np.linspace(16, 19, 100),
        }
    )

    def solve(spot, rate, strike, expiry, kind, target):
        sigma = 0.3
        for _ in range(50):
            d1 = (np.log(spot / strike) + (rate + sigma**2 / 2) * expiry) / (sigma * expiry**0.5)
            d2 = d1 - sigma * expiry**0.5
            bond = strike * np.exp(-rate * expiry)
            if kind == "call":
                price = spot * stats.norm.cdf(d1) - bond * stats.norm.cdf(d2)
            elif kind == "put":
                price = bond * stats.norm.cdf(-d2) - spot * stats.norm.cdf(-d1)
            else:
                raise ValueError(f"unknown option type {kind}")
            if abs(price - target) < 1e-11:
                return sigma
            sigma -= (price - target) / (spot * stats.norm.pdf(d1) * expiry**0.5)
        raise RuntimeError("no convergence")

    def loss(p):
        total = 0.0
        for row in quotes.itertuples():
            total += (solve(p[0], p[1], row.strike, row.expiry, row.kind, row.price) - 0.3) ** 2
        return total

    return loss, np.array([100.0, 0.02])


def spiking_network():
    """Boolean masks that reset neurons, and the indices of those that fired."""
    rng = np.random.default_rng(2)
    weights, drive = rng.normal(0, 0.4, (50, 50)), rng.uniform(4, 10, 50)

    def loss(p):
        a, b, d, gain = p
        v = np.full(50, -65.0)
        u, trace = b * v, []
        for _ in range(2_000):
            fired = np.where(v >= 30)[0]
            v[fired] = -65.0
            u[fired] += d
            current = gain * drive + weights[:, fired].sum(axis=1)
            v += 0.05 * (0.04 * v**2 + 5 * v + 140 - u + current)
            u += 0.05 * a * (b * v - u)
            v[v > 30] = 30
            trace.append(u.mean())
        return np.var(trace)

    return loss, np.array([0.02, 0.2, 8.0, 1.0])


def fibre():
    """Complex fields with an FFT in each step."""
    t = np.linspace(-20, 20, 256, endpoint=False)
    omega = 2 * np.pi * np.fft.fftfreq(256, t[1] - t[0])

    def loss(p):
        amplitude, dispersion, kerr = p
        field, dz = (amplitude / np.cosh(t)).astype(complex), 0.002
        linear = np.exp(-0.5j * dispersion * omega**2 * dz)
        for _ in range(1_000):
            field = np.fft.ifft(linear * np.fft.fft(field))
            field *= np.exp(1j * kerr * np.abs(field) ** 2 * dz)
        return np.sum(t**2 * np.abs(field) ** 2)

    return loss, np.array([1.2, 1.0, 0.9])


def qubit_pulse():
    """A product of small complex matrices, in a loop over the parameters themselves."""
    sx, sz = np.array([[0, 1], [1, 0]], complex), np.array([[1, 0], [0, -1]], complex)

    def loss(pulse):
        gate, dt, detuning = np.eye(2, dtype=complex), 0.002, 0.5
        for amplitude in pulse:
            rate = np.hypot(amplitude, detuning)
            axis = (amplitude * sx + detuning * sz) / rate
            gate = (np.cos(rate * dt) * np.eye(2) - 1j * np.sin(rate * dt) * axis) @ gate
        return 1 - abs(np.trace(sx.conj().T @ gate)) ** 2 / 4

    return loss, 1 + 0.3 * np.sin(np.arange(2_000) / 100)


def planets():
    """A list of dataclasses, changed in place, and itertools.combinations."""

    @dataclass
    class Body:
        mass: float
        position: np.ndarray
        velocity: np.ndarray

    def loss(masses):
        bodies = [Body(1.0, np.zeros(3), np.zeros(3))]
        for radius, mass in enumerate(masses, start=1):
            bodies.append(Body(mass, np.array([radius, 0, 0.01]), np.array([0, radius**-0.5, 0.0])))
        dt = 0.01
        for _ in range(800):
            for a, b in itertools.combinations(bodies, 2):
                gap = b.position - a.position
                pull = gap / np.linalg.norm(gap) ** 3
                a.velocity += dt * b.mass * pull
                b.velocity -= dt * a.mass * pull
            for body in bodies:
                body.position += dt * body.velocity
        return sum(body.position[0] for body in bodies)

    return loss, np.array([0.003, 0.01, 0.005])


def reentry():
    """A while loop with adaptive steps, np.interp, and a trajectory of tuples."""
    heights = np.linspace(0, 130e3, 27)
    log_density = np.log(1.225) - heights / 7_200

    def loss(p):
        def rates(y):
            height, speed, angle = y
            drag = 0.5 * np.exp(np.interp(height, heights, log_density)) * speed**2 / p[0]
            turn = (p[1] * drag - (9.81 - speed**2 / 6.4e6) * np.cos(angle)) / speed
            return np.array([speed * np.sin(angle), -drag - 9.81 * np.sin(angle), turn])

        t, h, y, path = 0.0, 0.1, np.array([120e3, 7_500.0, -0.1]), []
        while t < 300:
            h = min(h, 300 - t)
            k1 = rates(y)
            k2 = rates(y + h * k1)
            error = np.max(np.abs(h / 2 * (k2 - k1)) / (1 + np.abs(y)))
            if error > 1e-6:
                h /= 2
                continue
            t, y = t + h, y + h / 2 * (k1 + k2)
            path.append((t, *y))
            if error < 1e-7:
                h *= 2
        return np.array(path)[-1, 2]

    return loss, np.array([400.0, 0.3])


def hidden_markov():
    """The forward algorithm with scipy.special.logsumexp."""
    rng = np.random.default_rng(3)
    symbols = rng.integers(0, 6, 800)

    def loss(x):
        moves = special.log_softmax(x[:16].reshape(4, 4), axis=1)
        emits = special.log_softmax(x[16:].reshape(4, 6), axis=1)
        alpha = np.log(0.25) + emits[:, symbols[0]]
        for symbol in symbols[1:]:
            alpha = special.logsumexp(alpha[:, None] + moves, axis=0) + emits[:, symbol]
        return -special.logsumexp(alpha)

    return loss, rng.normal(size=40)


def time_warping():
    """A table that is a list of lists, filled with the minimum of three neighbours."""
    reference = np.sin(np.linspace(0, 3, 160) ** 2).tolist()

    def loss(series):
        n, m = len(series), len(reference)
        table = [[float("inf")] * (m + 1) for _ in range(n + 1)]
        table[0][0] = 0
        for i, a in enumerate(series, 1):
            for j, b in enumerate(reference, 1):
                best = min(table[i - 1][j], table[i][j - 1], table[i - 1][j - 1])
                table[i][j] = (a - b) ** 2 + best
        return table[-1][-1]

    return loss, 0.9 * np.sin(np.linspace(0.1, 9, 150))


def alignment():
    """Strings, a dict keyed by pairs of letters, and two rows that are swapped."""
    rng = np.random.default_rng(4)
    first, second = ("".join(rng.choice(list("ACGT"), 100)) for _ in range(2))

    def loss(p):
        match, mismatch, gap = p
        score = {(a, b): match if a == b else mismatch for a in "ACGT" for b in "ACGT"}
        previous, current = gap * np.arange(len(second) + 1), np.zeros(len(second) + 1)
        for i in range(1, len(first) + 1):
            current[0] = i * gap
            for j in range(1, len(second) + 1):
                current[j] = np.logaddexp(
                    previous[j - 1] + score[first[i - 1], second[j - 1]],
                    np.logaddexp(previous[j], current[j - 1]) + gap,
                )
            previous, current = current, previous
        return previous[-1]

    return loss, np.array([2.0, -1.0, -1.5])


def equaliser():
    """A cascade of filter objects, each with a state and a __call__ method."""
    signal = np.random.default_rng(5).normal(size=6_000)

    class Biquad:
        def __init__(self, frequency, quality):
            alpha, cosine = np.sin(frequency) / (2 * quality), np.cos(frequency)
            self.b = np.array([0.5, 1, 0.5]) * (1 - cosine) / (1 + alpha)
            self.a = [-2 * cosine / (1 + alpha), (1 - alpha) / (1 + alpha)]
            self.z1 = self.z2 = 0.0

        def __call__(self, x):
            y = self.b[0] * x + self.z1
            self.z1 = self.b[1] * x - self.a[0] * y + self.z2
            self.z2 = self.b[2] * x - self.a[1] * y
            return y

    def loss(p):
        stages = [Biquad(frequency, quality) for frequency, quality in p.reshape(-1, 2)]
        output = np.empty_like(signal)
        for n, sample in enumerate(signal):
            for stage in stages:
                sample = stage(sample)
            output[n] = sample
        return np.mean(output**2)

    return loss, np.array([0.5, 0.7, 0.8, 1.2, 1.1, 0.9])


def echo_canceller():
    """A delay line shifted with np.roll, and errors collected with np.append."""
    rng = np.random.default_rng(6)
    far = rng.normal(size=2_500)
    near = np.convolve(far, rng.normal(size=12))[:2_500] + 0.1 * rng.normal(size=2_500)

    def loss(p):
        taps, line, errors = np.zeros(16), np.zeros(16), np.array([])
        for x, wanted in zip(far, near, strict=True):
            line = np.roll(line, 1)
            line[0] = x
            error = wanted - taps.dot(line)
            taps = p[1] * taps + p[0] * error * line / (1e-3 + line @ line)
            errors = np.append(errors, error)
        return np.mean(errors**2)

    return loss, np.array([0.5, 0.98])


def reactions():
    """Namedtuples of dicts, a defaultdict and math.prod over a generator expression."""
    Reaction = namedtuple("Reaction", "reactants products")
    network = [
        Reaction({"E": 1, "S": 1}, {"ES": 1}),
        Reaction({"ES": 1}, {"E": 1, "S": 1}),
        Reaction({"ES": 1}, {"E": 1, "P": 1}),
        Reaction({"P": 2}, {"D": 1}),
    ]

    def loss(constants):
        amounts = {"E": 0.5, "S": 2.0, "ES": 0.0, "P": 0.0, "D": 0.0}
        for _ in range(2_000):
            change = defaultdict(float)
            for k, reaction in zip(constants, network, strict=True):
                rate = k * math.prod(amounts[s] ** n for s, n in reaction.reactants.items())
                for species, n in reaction.reactants.items():
                    change[species] -= n * rate
                for species, n in reaction.products.items():
                    change[species] += n * rate
            for species in amounts:
                amounts[species] += 0.005 * change[species]
        return amounts["D"]

    return loss, np.array([2.0, 0.5, 1.0, 0.3])


def battery():
    """A class with properties, np.polyval and np.clip, driven by pandas columns."""
    seconds = np.arange(2_000)
    log = pd.DataFrame({"current": 2 + 3 * np.sin(seconds / 50), "voltage": 4 - seconds / 5e3})

    class Cell:
        CURVE = [0.6, -0.9, 1.2, 3.3]

        def __init__(self, capacity, r0, r1, tau):
            self.capacity, self.r0, self.r1, self.tau = capacity, r0, r1, tau
            self.charge, self.polarisation = 0.9, 0.0

        @property
        def open_circuit(self):
            return np.polyval(self.CURVE, self.charge)

        def step(self, current, dt=1.0):
            self.charge = np.clip(self.charge - current * dt / (3_600 * self.capacity), 0, 1)
            self.polarisation += dt * (self.r1 * current - self.polarisation) / self.tau
            return self.open_circuit - self.r0 * current - self.polarisation

    def loss(p):
        cell, total = Cell(*p), 0
        for i in range(len(log)):
            total += (cell.step(log["current"].iloc[i]) - log.loc[i, "voltage"]) ** 2
        return np.sqrt(total / len(log))

    return loss, np.array([2.5, 0.03, 0.02, 40.0])


def savings():
    """Value iteration to a tolerance, with a progress print and a loop that has an else."""
    assets, incomes = np.linspace(0, 10, 30), [0.7, 1.3]
    transition = np.array([[0.9, 0.1], [0.2, 0.8]])

    def loss(p, verbose=False):
        beta, interest, aversion = p
        value = np.zeros((2, 30))
        for sweep in range(1_000):
            updated = np.empty_like(value)
            for s, income in enumerate(incomes):
                expected = transition[s] @ value
                for i, wealth in enumerate(assets):
                    spending = (1 + interest) * wealth + income - assets
                    feasible = spending > 0
                    utility = spending[feasible] ** (1 - aversion) / (1 - aversion)
                    updated[s, i] = np.max(utility + beta * expected[feasible])
            distance = np.abs(updated - value).max()
            value = updated
            if verbose and sweep % 25 == 0:
                print(f"sweep {sweep}: {distance:.2e}")
            if distance < 1e-7:
                break
        else:
            raise RuntimeError("value iteration did not converge")
        return value.mean()

    return loss, np.array([0.88, 0.03, 2.0])


def call_centre():
    """A heap of servers, with exponential draws for each customer."""

    def loss(p):
        rng = np.random.default_rng(7)
        free_at, clock, waits = [0.0] * 3, 0.0, []
        for _ in range(10_000):
            clock += rng.exponential() / p[0]
            start = max(clock, heapq.heappop(free_at))
            heapq.heappush(free_at, start + rng.exponential() / p[1])
            waits.append(start - clock)
        return sum(waits) / len(waits)

    return loss, np.array([2.4, 1.0])


def supply_chain():
    """Deques as a pipeline of orders and as a moving window."""
    demands = np.random.default_rng(8).gamma(9, 1, 10_000).tolist()

    def loss(p):
        cover, gain = p
        pipeline, recent = deque([9.0] * 4), deque(maxlen=8)
        stock, cost = 20.0, 0.0
        for demand in demands:
            stock += pipeline.popleft() - demand
            recent.append(demand)
            forecast = sum(recent) / len(recent)
            pipeline.append(max(0.0, forecast + gain * (cover * forecast - stock - sum(pipeline))))
            cost += stock if stock > 0 else -5 * stock
        return cost / len(demands)

    return loss, np.array([4.1, 0.3])


def robot_arm():
    """Homogeneous transforms, np.cross, np.linalg.solve and a try around it."""
    targets = [np.array([1 + 0.3 * np.cos(s), 0.3 * np.sin(s), 0.5]) for s in np.arange(300) / 40]

    def link(angle, length, twist):
        c, s, ct, st = np.cos(angle), np.sin(angle), math.cos(twist), math.sin(twist)
        return np.array(
            [
                [c, -s * ct, s * st, length * c],
                [s, c * ct, -c * st, length * s],
                [0, st, ct, 0],
                [0, 0, 0, 1],
            ]
        )

    def loss(lengths):
        angles, effort = np.array([0.1, 0.9, -0.8, -0.4]), 0.0
        for target in targets:
            frames = [np.eye(4)]
            for angle, length, twist in zip(angles, lengths, [np.pi / 2, 0, 0, 0], strict=True):
                frames.append(frames[-1] @ link(angle, length, twist))
            tip = frames[-1][:3, 3]
            jacobian = np.column_stack([np.cross(f[:3, 2], tip - f[:3, 3]) for f in frames[:-1]])
            try:
                move = np.linalg.solve(jacobian @ jacobian.T + 0.01 * np.eye(3), target - tip)
            except np.linalg.LinAlgError:
                continue
            step = jacobian.T @ move
            angles = angles + step
            effort += step @ step
        return effort

    return loss, np.array([0.2, 0.6, 0.5, 0.3])


def character_model():
    """An LSTM in float32 with a dict of weights, np.split and states appended to a list."""
    rng = np.random.default_rng(9)
    text = rng.integers(0, 20, 1_000)
    one_hot = np.eye(20, dtype=np.float32)

    def loss(x):
        x = x.astype(np.float32)
        net = {"gates": x[:2_304].reshape(64, 36), "out": x[2_304:].reshape(16, 20)}
        h, c, states = np.zeros(16, np.float32), np.zeros(16, np.float32), []
        for token in text[:-1]:
            i, f, o, g = np.split(net["gates"] @ np.concatenate([one_hot[token], h]), 4)
            c = special.expit(f + 1) * c + special.expit(i) * np.tanh(g)
            h = special.expit(o) * np.tanh(c)
            states.append(h)
        scores = special.log_softmax(np.stack(states) @ net["out"], axis=1)
        return -scores[np.arange(len(states)), text[1:]].mean()

    return loss, 0.3 * rng.normal(size=2_624)


def opinions():
    """A list of dicts as agents, ragged lists of neighbours and nested comprehensions."""
    rng = np.random.default_rng(10)
    friends = [rng.choice(60, rng.integers(2, 8), replace=False).tolist() for _ in range(60)]
    initial = rng.uniform(-1, 1, 60)

    def loss(p):
        agents = [{"opinion": x, "stubborn": i % 7 == 0} for i, x in enumerate(initial)]
        for _ in range(100):
            gaps = [
                [agents[j]["opinion"] - agent["opinion"] for j in friends[i]]
                for i, agent in enumerate(agents)
            ]
            for agent, seen in zip(agents, gaps, strict=True):
                if not agent["stubborn"]:
                    agent["opinion"] += p[0] * sum(g * np.exp(-p[1] * g**2) for g in seen)
        return np.std([agent["opinion"] for agent in agents])

    return loss, np.array([0.02, 1.5])


def magnetotellurics():
    """Complex scalars, a reversed recursion through layers, and a helper called by a list."""
    frequencies, thickness = np.logspace(-3, 3, 200), np.full(29, 150.0)
    mu = 4e-7 * np.pi

    def impedance(resistivity, omega):
        z = np.sqrt(1j * omega * mu * resistivity[-1])
        for j in reversed(range(len(thickness))):
            intrinsic = np.sqrt(1j * omega * mu * resistivity[j])
            t = np.tanh(intrinsic / resistivity[j] * thickness[j])
            z = intrinsic * (z + intrinsic * t) / (intrinsic + z * t)
        return z

    def loss(model):
        omega = 2 * np.pi * frequencies
        z = np.array([impedance(10**model, w) for w in omega])
        return np.mean((np.log10(abs(z) ** 2 / (omega * mu)) - 2) ** 2 + np.angle(z) ** 2)

    return loss, 2 + 0.5 * np.sin(np.arange(30))


def fishery():
    """An endless generator consumed through islice, with scipy.special in the likelihood."""
    catches = np.random.default_rng(11).poisson(30, 8_000)

    def seasons(growth, capacity, effort):
        biomass = capacity / 2
        for week in itertools.count():
            caught = effort * (1 + 0.5 * math.sin(week / 8.3)) * biomass
            biomass += growth * biomass * (1 - biomass / capacity) - caught
            yield week, caught

    def loss(p):
        total, size = 0.0, p[3]
        for week, mean in itertools.islice(seasons(*p[:3]), len(catches)):
            k = catches[week]
            total -= special.gammaln(k + size) - special.gammaln(size) - math.lgamma(k + 1)
            total -= size * np.log(size / (size + mean)) + special.xlogy(k, mean / (size + mean))
        return total

    return loss, np.array([0.2, 900.0, 0.05, 10.0])


def truss():
    """Assembly through np.ix_, np.outer and np.block, in a loop over a list of pairs."""
    nodes = np.array([(i, j) for i in range(16) for j in range(10)], float)
    bars = [
        (a, b)
        for a, b in itertools.combinations(range(len(nodes)), 2)
        if math.dist(nodes[a], nodes[b]) < 1.5
    ]

    def loss(areas):
        stiffness = np.zeros((320, 320))
        for area, (a, b) in zip(areas, bars, strict=True):
            span = nodes[b] - nodes[a]
            length = np.linalg.norm(span)
            k = area * np.outer(span, span) / length**3
            dofs = [2 * a, 2 * a + 1, 2 * b, 2 * b + 1]
            stiffness[np.ix_(dofs, dofs)] += np.block([[k, -k], [-k, k]])
        load = np.zeros(300)
        load[-1] = -1
        return load @ np.linalg.solve(stiffness[20:, 20:], load)

    return loss, np.ones(len(bars))


WORKLOADS = [
    epidemic, heston, implied_volatility, spiking_network, fibre, qubit_pulse,
    planets, reentry, hidden_markov, time_warping, alignment, equaliser,
    echo_canceller, reactions, battery, savings, call_centre, supply_chain,
    robot_arm, character_model, opinions, magnetotellurics, fishery, truss,
]  # fmt: skip

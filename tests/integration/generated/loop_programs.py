"""Source text of random functions with long loops. A seed always gives the same text.

Every function has the same variables, and returns all of them beside its value. The statements
contract, so that the values stay bounded and rounding errors do not grow.
"""

import random
import re
from itertools import count

HEADER = """\
import math
from collections import deque
from itertools import repeat

import numpy as np


class Box:
    def __init__(self, value, array):
        self.value, self.array = value, array

    def relax(self, goal):
        self.value = 0.6 * self.value + 0.3 * np.sin(goal)
        return self.value


def damp(array, by):
    array *= 0.7
    array += 0.2 * np.sin(by)
    return array


def flat(item):
    if isinstance(item, Box):
        item = vars(item)
    if isinstance(item, dict):
        item = list(item.values())
    if isinstance(item, (list, tuple, deque)):
        return np.concatenate([np.zeros(0), *map(flat, item)])
    return np.ravel(item)

"""

# The first values of each variable. Those of a, b and c have {N} elements, and v and w have three.
STARTS = {
    "s": ["x[0]", "x[0] * x[1]", "0.3", "0"],
    "t": ["x[1]", "float(x[1])", "0.0"],
    "u": ["x[2]", "s", "np.float64(0.2)", "1"],
    "k": ["0", "1", "np.int64(2)"],
    "m": ["0", "1", "True"],
    "a": ["np.sin(grid * x[0] + x[3])", "np.cos(grid)", "np.zeros({N})"],
    "b": ["np.cos(grid * x[1])", "a", "np.zeros({N})", "a.copy()"],
    "c": ["grid * x[2] / {N}", "a", "b", "np.ones({N})", "np.ones({N})", "b[::-1]"],
    "v": ["x[:3] * 0.5", "a[1:4]", "np.zeros(3)", "b[::2][:3]"],
    "w": ["np.cos(x[1:])", "v", "a[:3]", "c[-3:]", "np.ones(3)"],
    "z": ["x[3]", "0", "x[:2] * 1.0"],
    "M": ["np.outer(x[:3], x[1:]) / 3", "np.eye(3) / 2", "(np.outer(x[:3], x[1:]) / 3).T"],
    "d": ["{{'p': x[3], 'q': 0, 'array': a}}", "{{'p': 0.1, 'q': s, 'array': b * 0.5}}"],
    "o": ["Box(x[2], b)", "Box(0, np.zeros({N}))"],
    "o2": ["o", "Box(x[0], a)", "Box(0.5, c * 0.5)"],
    "q": ["[x[0], 0.5, 0]", "[x[0], x[1], x[2]]", "[0.0] * 3"],
    "r": ["q", "[0.1, 0.2, x[3]]"],
    "ring": ["[a, b, c]", "[a * 0.5, b * 0.5, c * 0.5]", "[a] * 3"],
    "long": ["[0.0] * 110", "[0] * 110", "list(np.sin(data + x[0]))"],
    "out": ["np.zeros(110)", "data * x[1]"],
    "rows": ["np.zeros((110, 3))", "np.outer(data, x[:3])"],
    "log": ["[x[0]]", "[0.0, 1]", "[s, t]"],
    "kept": ["[a]", "[a.copy()]", "[b, a]"],
    "views": ["[v]", "[np.zeros(3)]"],
    "pairs": ["[(s, a)]", "[(0, b * 1.0)]"],
    "boxes": ["[o]", "[Box(0.1, a * 1.0)]"],
    "window": ["deque([x[0]], maxlen=4)", "deque([0.0, t], maxlen=3)"],
}

# {s} and {t} are any two numbers, {a} and {b} long arrays, {v} and {w} short ones. {e} is a bounded
# expression, {c} a condition, {j} an index into three elements and {rare} a late iteration.
NUMBERS = [
    "{s} = 0.5 * {s} + 0.4 * {e}",
    "{s} = 0.5 * {e} * {e}",
    "{s} *= 0.6\n{s} += 0.3 * {e}",
    "{s}, {t} = {t}, 0.7 * {s} + 0.2 * {e}",
    "{s} = {t}",
    "{s} = {e} if {c} else 0",
    "{s} = max(0.8 * {e}, 0.137)",
    "{s} = min({s}, 0.8 * {e}, 1)",
    "{s} = 0.5 * {e} / (1 + {t} ** 2)",
    "{s} = 0.4 * {e} + 0.3 * math.sin({t})",
    "k = (3 * k + i) % 7",
    "k += {c}",
    "k, m = divmod(k + i, 5)",
    "m = m + 1 if m < 9 else m / 4",
    "m = m + 0.01 * {e} if i > {rare} else m + 1",
    "{s} = 0.5 * o.relax({e}) + 0.3 * o2.value",
    "o, o2 = o2, o",
    "o = Box(0.5 * o2.value + 0.3 * {e}, {a})",
    "q, r = r, q",
    "q[{j}] = 0.5 * r[{j}] + 0.4 * {e}",
    "q = [q[1], q[2], 0.8 * {e}]",
    "q.append(0.8 * {e})\n{s} = q.pop(0)",
    "r[:] = q[::-1]",
    "d = {{'p': d['q'], 'q': 0.8 * {e}, 'array': {a}}}",
    "d[('p', 'q')[i % 2]] = 0.8 * {e}",
    "long[i + 1] = 0.5 * long[i] + 0.4 * {e}",
    "long[-i] += 0.3 * {e}",
    "{s} = 0.5 * push({e})",
    "{s} = (lambda y, by=0.4: by * np.sin(y + 0.1 * i))({e})",
    "q = [0.5 * y + 0.2 * np.sin({t}) for y in r]",
    "{s} = sum(np.sin(y) * p for y, p in zip(q, {v})) / 5",
    "{s} = 0.3 * sum([np.sin(y) for y in {v} if y > 0.137])",
]
ARRAYS = [
    "{a} = 0.5 * {b} + 0.4 * np.sin({a} + {e})",
    "{a}[:] = 0.5 * {b} + 0.3 * {e}",
    "{a} *= 0.6\n{a} += 0.3 * np.tanh({b} + {e})",
    "{a} = {b}",
    "{a} = {b}.copy()",
    "{a} = {b} if {c} else {a} * 0.9",
    "{a}, {b} = {b}, {a}",
    "a, b, c = b, c, a",
    "{a}[1:-1] = 0.3 * ({b}[2:] + {b}[:-2]) + 0.2 * {e}\n{a}, {b} = {b}, {a}",
    "c[:] = 0.5 * b - 0.3 * a + 0.2 * {e}\na, b, c = b, c, a",
    "{a}[1:] = {b}[:-1]",
    "{a}[:-1] = {a}[1:]\n{a}[-1] = {e}",
    "{a}[:] = {b}[::-1]",
    "{a}[1:] += {b}[:-1]\n{a} *= 0.45",
    "{a} = {b}[::-1]",
    "{a}[i % {N}] = 0.8 * {e}",
    "{a}[-1 - i % {N}] *= 0.8 * {e}",
    "{a}[: i % {N}] *= 0.9",
    "{a}[-i:] = 0.5 * {b}[-i:] + 0.2 * {e}",
    "{a}[i::-2] = 0.8 * {e}",
    "{a}[{b} > 0.137] *= 0.8",
    "{a}[[0, 2, 0]] = 0.8 * {v}",
    "{a} = np.where({b} > 0.137, 0.5 * {a}, {e})",
    "{a} = 0.8 * np.roll({b}, i % 3) + 0.1 * {e}",
    "{a} = np.concatenate([{b}[3:], 0.8 * {v}])",
    "{a} = damp({b}, {e})",
    "np.multiply({a}, 0.8 * {e}, out={b})",
    "{v} = {a}[1:][:3]",
    "{v} = {a}[i % 3 : i % 3 + 3]",
    "{v} = {a}[:-4:-1]",
    "{v} = M[{j}]",
    "{v} = M[:, {j}]",
    "{v} = rows[i]",
    "v, w = w, v",
    "{v} *= 0.7\n{v} += 0.2 * {e}",
    "{v}[:] = 0.5 * {w} + 0.3 * {e}",
    "{v}[{j}] = 0.8 * {e}",
    "{v} = np.tanh(M @ {w} / 3 + {e})",
    "{v} = np.array([0.5 * {s}, {e}, 0.5 * {w}[0]])",
    "{s}, {t}, _ = 0.8 * {v}",
    "M = M.T",
    "M[:] = 0.5 * M.T + 0.2 * np.outer(np.sin({v}), np.cos({w}))",
    "M[0], M[1] = M[1], 0.8 * M[0]",
    "ring[{j}] = {a}",
    "{a} = ring[{j}]",
    "ring[i % 3][:] = 0.6 * ring[(i + 1) % 3] + 0.3 * {e}",
    "ring = ring[1:] + ring[:1]",
    "out[i] = 0.5 * out[i - 1] + 0.4 * {e}",
    "rows[i + 1] = 0.5 * rows[i] + 0.4 * {v}",
    "z = np.sin(out[: i + 1] + {s})",
    "z = {a}[i % 4 :]",
]
LISTS = [
    "log.append({e})",
    "log.append({s})",
    "log.append(k if {c} else {e})",
    "log.append(0.5 * log[-1] + 0.3 * {e})",
    "log[-1] *= 0.8",
    "log += [{s}, {e}]",
    "log.append({e})\nif {c}:\n    {s} = np.sin(log.pop())",
    "kept.append({a})",
    "kept.append({a}.copy())",
    "kept.append({a} * 0.9)\n{a} = kept[-1]",
    "kept.append(0.6 * kept[-1] + 0.3 * {e})",
    "kept.append({a})\n{a} = 0.8 * np.sin({a} + {e})",
    "kept.append({a})\n{a}[0] = 0.8 * {e}",
    "kept[-1][1] = 0.8 * {e}",
    "{a} = kept[len(kept) // 2]",
    "views.append({v})",
    "views.append({a}[:3])",
    "views.append({v} * 0.9)\nviews[-2] *= 0.9",
    "pairs.append(({e}, {a}))",
    "pairs.append((i, {a} * 0.5))",
    "{s}, {a} = 0.5 * np.sin(pairs[-1][0]), pairs[-1][1]",
    "boxes.append(Box({e}, {a}))",
    "boxes.append(o)",
    "boxes[-1].value = 0.8 * {e}",
    "window.append({e})\n{s} = 0.8 * sum(window) / len(window)",
    "window.appendleft(0.5 * window[-1] + 0.3 * {e})",
]
SURPRISES = [
    "if i == {rare}:\n    print('rare', i, k)",
    "if i % 17 == 16 and {c}:\n    print('seldom', i)",
    "if i == {rare}:\n    z = {v} * 0.5\nz = 0.6 * z + 0.3 * {e}",
    "if i == {rare}:\n    z = np.append(z, {e})",
    "if i == {rare}:\n    {s} = 1",
    "if i == {rare}:\n    {a} = {b}",
    "if i == {rare}:\n    k = np.int32(k)",
    "if i == {rare}:\n    log.append(np.float32(0.5))",
    "if i == {rare}:\n    d['late'] = {e}",
    "if i == {rare}:\n    o.late = {a}",
    "if i == {rare}:\n    {a} = np.arange({N}) / {N}",
    "late = None if i < {rare} else {e}\nif late is not None:\n    {s} = 0.8 * late",
    "try:\n    {s} = 0.8 * data[:{rare}][i] * {e}\nexcept IndexError:\n    {t} = 0.5 * {e}",
    "try:\n    {v}[0] *= 0.9\n    {v}[i // 15] = 0.8 * {e}\nexcept IndexError:\n    k += 1",
    "try:\n    {s} = 0.5 * {e}\n    {t} = 1 / (i - {rare})\nexcept ZeroDivisionError:\n    k = 0",
    "try:\n    m = 7 % (i - {rare})\nexcept ZeroDivisionError:\n    m = 0.5\nfinally:\n    k += 1",
    "{s} = 0.5 * {e} + 0.3 * (1 / (i - {rare}))",
    "{a}[0] *= 0.9\n{s} = 0.8 * q[i // 13]",
    "{s} = 0.5 * math.sqrt(({rare} - i) / 40) * {e}",
    "if i == {rare}:\n    raise ValueError(i)",
    "if i >= {rare} and {c}:\n    break",
    "if i >= {rare} and {c}:\n    {RETURN}",
    "if {c}:\n    continue",
]
INNER_LOOPS = [
    "for j in range(3):",
    "for j in range(i % 4):",
    "for j in (2, 0):",
    "for j, y in enumerate({v}):\n    {s} = 0.5 * {s} + 0.3 * y",
    "j = 3\nwhile j > 0 and {c}:\n    j -= 1",
]
LOOPS = [
    "for i in range({n}):",
    "for i in range({n}):",
    "for i, datum in enumerate(data[:{n}]):\n    t = 0.6 * t + 0.3 * datum",
    "for i, datum in zip(range({n}), data.tolist()):\n    u = 0.6 * u + 0.3 * datum",
    "i = -1\nwhile i < {n}:\n    i += 1",
    "i = -1\nwhile True:\n    i += 1\n    if i >= {n}:\n        break",
]
COMPREHENSIONS = [
    "log += [{e} for i in range({n})]",
    "log += [push({e}) for i in range({n}) if {c}]",
    "kept += [damp({a}, {e}) for i in range({n})]",
    "pairs += [({e}, {a} * data[i]) for i in range({n})]",
    "total += sum({e} * data[i] for i in range({n})) / 10",
]
EXPRESSIONS = [
    "np.sin({s} + x[{j}])",
    "np.tanh({s} * data[i] + x[3])",
    "np.cos(0.3 * i + x[0])",
    "x[{j}] * data[i]",
    "np.sin({v}[{j}] + x[1])",
    "np.sin({a}[i % {N}] + x[2])",
    "np.tanh({a}.mean() + 0.5 * {s})",
    "np.sin({v} @ {w} / 4 + x[0])",
    "np.sin(np.sum({a}[-i:] * x[1]) / {N})",
    "np.sin(np.sum({a}[2 : i - 20]) / {N} + x[2])",
    "np.sin(0.1 * k + 0.1 * m + x[3])",
    "np.sin(log[-1] + x[1])",
    "np.sin(np.mean(z) + x[2])",
    "np.sin(M[{j}, 1] + x[0])",
]
CONDITIONS = [
    "i % 3 == 0",
    "i % 2",
    "i > {rare}",
    "k % 2 == 0",
    "data[i] > 0.3",
    "{s} > 0.137",
    "{s} + data[i] < 0.071",
    "-0.4137 < {v}[{j}] * data[i] < 0.2137",
    "{a}[1] + data[i] > 0.137",
    "{a} is {b}",
    "(i % 5 == 1 or {s} * data[i] > 0.2137)",
]
NUMBER_PLACES = ["s", "t", "u", "s", "t", "d['p']", "d['q']", "o.value", "q[0]", "r[-1]"]
ARRAY_PLACES = ["a", "b", "c", "a", "b", "a", "b", "c", "d['array']", "o.array"]

# These writes show which arrays share their memory.
WRITES = {
    "a": "a *= 0.9",
    "b": "b[1] += 0.25",
    "v": "v[2] -= 0.5 * x[0]",
    "M": "M[0] *= 0.5",
    "kept": "kept[-1][0] += x[1]",
    "views": "views[-1][1] += 0.125",
    "pairs": "pairs[-1][1][2] *= 0.5",
    "q": "q[1] = q[1] + 0.5",
}
CLOSURE = """\
memory = 0

def push(y):
    nonlocal memory
    memory = 0.5 * memory + 0.4 * np.sin(y)
    return memory
"""


def indented(text):
    return "\n".join(line and "    " + line for line in text.split("\n"))


class Writer:
    """Makes the choices for one program. Few places are in use, so that the statements interact."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.size = rng.choice([5, 6, 70, 97])
        self.numbers, self.arrays = rng.sample(NUMBER_PLACES, 3), rng.sample(ARRAY_PLACES, 4)
        self.kinds = rng.choice(
            [[NUMBERS], [ARRAYS], [ARRAYS], [ARRAYS, LISTS], [NUMBERS, ARRAYS, LISTS]]
        )

    def fill(self, template, is_inner=False):
        rng = self.random
        (s, t), (a, b) = rng.sample(self.numbers, 2), rng.sample(self.arrays, 2)
        v, w = rng.sample("vw", 2)
        fixed = {"s": s, "t": t, "a": a, "b": b, "v": v, "w": w, "N": self.size}
        fixed |= {"rare": rng.randrange(25, 45), "n": rng.randrange(40, 100), "RETURN": "RETURN"}

        def part(match):
            if (name := match[1]) is None:
                return match[0][0]
            if name in ("e", "c"):
                return self.fill(rng.choice(EXPRESSIONS if name == "e" else CONDITIONS), is_inner)
            if name == "j":
                return rng.choice(["0", "-1", "i % 3", "k % 3"] + ["j % 3"] * 4 * is_inner)
            return str(fixed[name])

        return re.sub(r"\{\{|\}\}|\{(\w+)\}", part, template)

    def statement(self, depth, is_inner):
        rng, chance = self.random, self.random.random()
        if depth < 2 and chance < 0.2 - 0.1 * depth:
            text = f"if {self.fill('{c}', is_inner)}:\n{self.block(depth + 1, is_inner)}"
            return text + (f"\nelse:\n{self.block(depth + 1, is_inner)}" * (rng.random() < 0.5))
        if not depth and chance < 0.28:
            return f"{self.fill(rng.choice(INNER_LOOPS))}\n{self.block(depth + 1, True)}"
        kind = SURPRISES if chance > 0.87 else rng.choice(self.kinds)
        return self.fill(rng.choice(kind), is_inner)

    def block(self, depth, is_inner=False):
        length = self.random.randint(1, 2) if depth else self.random.randint(2, 4)
        return indented("\n".join(self.statement(depth, is_inner) for _ in range(length)))

    def loop(self):
        text = f"{self.fill(self.random.choice(LOOPS))}\n{self.block(0)}\n"
        text += self.fill("    total += 0.1 * {e} * {s}")
        if "while True" not in text and self.random.random() < 0.15:
            text += self.fill("\nelse:\n    {s} = 0.5 * {s}")
        caught = "except (IndexError, ZeroDivisionError, ValueError) as error:"
        text = f"try:\n{indented(text)}\n{caught}\n    print(type(error).__name__, i)"
        if self.random.random() < 0.15:
            text += "\n" + self.fill(self.random.choice(COMPREHENSIONS))
        return text

    def function(self):
        loop, starts = self.loop(), {}
        for name in reversed(STARTS):  # A first value may need the variables above it.
            if re.search(rf"(?<![\w.']){name}\b", "\n".join([loop, *starts.values()])):
                starts[name] = self.fill(self.random.choice(STARTS[name]))
        names = [*reversed(starts), "i", "total"] + ["memory"] * ("push" in loop)
        ending = f"return finish(total, {', '.join(f'{name}={name}' for name in names)})"
        lines = [f"grid, total, i = np.arange({self.size}.0), 0, 0"]
        lines += [f"{name} = {starts[name]}" for name in reversed(starts)]
        lines += [CLOSURE] * ("push" in loop) + [loop.replace("RETURN", ending)]
        lines += [write for name, write in WRITES.items() if name in starts]
        return "def f(x, data):\n" + indented("\n".join([*lines, ending])) + "\n"


FOOTER = """

def finish(value, **state):
    numbers = flat(state)
    value = value + np.sum(np.sin(numbers + np.arange(len(numbers)))) / len(numbers) ** 0.5
    return value, (plain(state), outline(state, []))


def plain(item):
    if isinstance(item, Box):
        item = vars(item)
    if isinstance(item, dict):
        return dict(zip(item, map(plain, item.values())))
    return list(map(plain, item)) if isinstance(item, (list, tuple, deque)) else item


def outline(item, seen):
    # The types of all the parts, and for each mutable one where it was first seen.
    label = type(item).__name__
    if isinstance(item, (np.ndarray, list, deque, dict, Box)):
        seen.append(item)
        label += " " + str(list(map(id, seen)).index(id(item)))
    if isinstance(item, Box):
        item = vars(item)
    if isinstance(item, dict):
        return label, dict(zip(item, map(outline, item.values(), repeat(seen))))
    if isinstance(item, (list, tuple, deque)):
        return label, list(map(outline, item, repeat(seen)))
    return label
"""


def source(seed):
    """The text of ``f(x, data)``, for 4 elements in ``x`` and 110 in ``data``."""
    return Writer(seed).function()


_serial = count()


def define(text):
    """A new function with new code, so that nothing is known of its loops."""
    scope = {"__name__": "generated"}
    exec(compile(module(text), f"<loop program {next(_serial)}>", "exec"), scope)
    return scope["f"]


def module(text):
    return f"{HEADER}\n{text}{FOOTER}"


def smaller(text):
    """The texts that lack one statement, or the head of one block."""
    lines = text.splitlines()
    depths = [len(line) - len(line.lstrip()) for line in lines]
    for i in reversed(range(1, len(lines) - 1)):
        end = next(j for j in range(i + 1, len(lines)) if depths[j] <= depths[i])
        yield "\n".join(lines[:i] + lines[end:])
        if end > i + 1:
            yield "\n".join(lines[:i] + [line[4:] for line in lines[i + 1 : end]] + lines[end:])
    for name in re.findall(r", (\w+)=\1\b", lines[-1]):
        yield re.sub(rf", {name}={name}\b", "", text)

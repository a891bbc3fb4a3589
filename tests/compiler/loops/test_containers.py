"""Dicts with computed keys, sets, text, ragged lists, and tables with named columns."""

import collections
import dataclasses
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import npgrad
from tests.compiler.loops import kit
from tests.compiler.loops.kit import X

DATA = kit.DATA[:200]
rng = np.random.default_rng(0)
TEAMS = [f"team {i}" for i in range(25)]
GAMES = [(*rng.choice(TEAMS, 2).tolist(), d) for d in DATA.tolist()]
FRIENDS = {7 * i - 90: (7 * rng.choice(70, 1 + i % 4) - 90).tolist() for i in range(70)}
TABLE = pd.DataFrame({"a": DATA, "k": np.arange(200) % 7, "team": [game[0] for game in GAMES]})
TABLES = {
    "mixed": TABLE,
    "filtered": TABLE[TABLE.k != 3][::-1],
    "numbers": TABLE[["a", "k"]],
    "float32": TABLE.astype({"a": np.float32}),
}
RECORDS = np.zeros(200, [("a", float), ("k", int), ("v", float, 3)])
RECORDS["a"], RECORDS["k"], RECORDS["v"] = DATA, np.arange(200), DATA[:, None] * [1, 2, 3]


@dataclasses.dataclass(frozen=True)
class State:
    position: float
    speed: float = 0.0


NAMES = {**vars(collections), **globals(), "replace": dataclasses.replace}
NAMES["SimpleNamespace"] = SimpleNamespace
RATE = """
    ratings, s = {}, 0.0
    for home, away, result in GAMES:
        miss = result - np.tanh({} - {})
        ratings[home] = {} + x[0] * miss
        s += miss**2 * (x[1] if home == away or away == "team 3" else 1)
    return s + sum(i * int(k[5:]) * v for i, (k, v) in enumerate(list(ratings.items())))
"""
PROGRAMS = [
    *[
        RATE.format(made, read.format("home"), read.format("away"), read.format("home"))
        for made, read in [
            ("dict.fromkeys(TEAMS, 0)", "ratings[{}]"),
            ("defaultdict(float)", "ratings[{}]"),
            ("defaultdict(lambda: x[2])", "ratings[{}]"),
            ("Counter()", "ratings[{}]"),
            ("OrderedDict()", "ratings.get({}, x[2])"),
            ("{'team 1': 2}", "(ratings[{0}] if {0} in ratings else 0.5)"),
        ]
    ],
    """
    known = {0: 1, 1: x[1]}
    for n in range(2, 200):
        known[n] = 0.5 * x[0] * known[n - 1] + 0.1 * known[n - 2] + 1 / len(known)
    return known[199] + (list(known) == list(range(200))) + (type(known[0]) is int)
    """,
    """
    best = {}
    for i in np.arange(-9, 9):
        for j in range(12):
            best[i, j] = x[0] * best.get((i - 1, j), 1.0) + 0.1 * best.get((i, j - 1), x[1])
    return best[8, 11] + sum(type(i) is np.int64 and type(j) is int for i, j in list(best))
    """,
    """
    views = {i: np.sin(x[0] * i) for i in FRIENDS}
    for _ in range(20):
        for i, friends in FRIENDS.items():
            views[i] = x[2] * sum(views[j] for j in friends) / len(friends) + views[-90]
    return sum(views.values())
    """,
    """
    days, chosen, s = {3 * i for i in range(40)}, frozenset(TEAMS[:9]), 0.0
    for day, (home, _, result) in enumerate(GAMES):
        s = s * x[0] + (result if day in days else x[1] if home in chosen else 0)
        s += (home in ("team 1", "team 2")) * x[2]
    return s
    """,
    """
    steps, s = {0: np.sin, 1: np.cos, 5: np.tanh}, x[0]
    for i in range(200):
        s = steps.get(i % 7, abs)(s * x[1] + 0.1)
    return s
    """,
    """
    weights, s = {letter: x[0] * i for i, letter in enumerate("ACDEFGHIKL")}, 0.0
    for letter in "ACDEFGHIKL" * 30:
        s = np.sin(s + weights[letter])
    return s
    """,
    """
    rates, s = {"rate0": x[0], "rate1": x[2]}, 0.0
    for d in DATA:
        for j in range(2):
            s = s * rates[f"rate{j}"] + d
    return s
    """,
    """
    levels = [np.linspace(0, 1, 81) * x[0]]
    for _ in range(80):
        levels.append(x[0] * levels[-1][1:] + x[2] * levels[-1][:-1])
    levels[40] *= 2
    return sum(np.sum(level**2) for level in levels[::10])
    """,
    """
    rows, row = [], [1]
    for _ in range(60):
        row = [x[2], *[np.sin(v) + x[0] for v in row]]
        rows.append(row)
    row.append(5.0)
    return sum(rows[-1]) + sum(rows[30]) + (type(rows[3]) is list)
    """,
    """
    views = [x[0] * i for i in range(70)]
    friends = [[(j + 90) // 7 for j in f] for f in FRIENDS.values()]
    for _ in range(200):
        gaps = [[views[j] - views[i] for j in friends[i]] for i in range(70)]
        for i, seen in enumerate(gaps):
            views[i] += 0.01 * x[1] * sum(seen)
    return np.var(views)
    """,
    """
    line, recent = [0.0] * 20, deque([0.0] * 5, maxlen=20)
    for d in DATA:
        line.insert(0, x[0] * line[7] + d)
        del line[-1]
        recent.appendleft(line[-1] + x[2] * recent[-1])
    return line[0] + recent[0] + recent[19]
    """,
    """
    state, t = State(1.0), 0.0
    for _ in range(200):
        t = round(t + 0.1, 3)
        state = replace(state, speed=state.speed - 0.1 * x[0] * state.position * t)
        state = replace(state, position=state.position + 0.01 * state.speed)
    return state.position + (t == 20.0)
    """,
    """
    wins, s = [], 0.0
    for i, game in enumerate(GAMES):
        recent = [g for g in GAMES[max(i - 30, 0) : i] if g[0] == game[0]]
        s = 0.9 * s + x[0] * sum(g[2] for g in recent)
        if game[2] > x[2]:
            wins.append(game)
    return s + (wins[-1] is GAMES[GAMES.index(wins[-1])]) * len(wins)
    """,
    """
    s = 0.0
    for row in RECORDS:
        a, k, v = row
        s = np.sin(s * x[0] + row["a"] * k + v @ x + RECORDS["a"][k] * RECORDS[k][0])
    return s + row["k"]
    """,
]
FOR = "s = 0.0\nfor {}:\n    s = np.sin(s * x[0] + {})\nreturn s + {}"
ON_TABLES = [
    FOR.format("i in range(len(df))", "df['a'].iloc[i] * df.k.values[i] + df.iat[-i, 1]", "i"),
    FOR.format("i in df.index", "df.loc[i, 'a'] * df.at[i, 'k'] + df['a'][i] + df.k.loc[i]", "i"),
    FOR.format("i in range(len(df))", "df.iloc[i]['a'] + (row := df.loc[1]).k", "row.size"),
    FOR.format("a, k in zip(df.a, df['k'])", "a * k", "(type(k) is int)"),
    FOR.format("i, a in enumerate(df['a'])", "a * i", "(type(a) is float)"),
    FOR.format("i, a in df.a.items()", "a * i", "i"),
    FOR.format("row in df.itertuples()", "row.a * row.Index + row[2]", "row._asdict()['k']"),
    FOR.format("a, k, *rest in df.itertuples(index=False)", "a * k", "len(rest)"),
    FOR.format("i, row in df.iterrows()", "row['a'] * i + row.k", "row.name + row.size"),
]


def check(body, **names):
    f = kit.function(body, **NAMES | names)
    kit.agrees(npgrad.value_and_grad(f), X, share=0.6)
    compiled = npgrad.jit(npgrad.value_and_grad(f), strict=True)
    for x in X, 1.01 * X, 0.98 * X:
        with npgrad.no_compile():
            want = npgrad.value_and_grad(f)(x)
        kit.assert_same(compiled(x), want)


@pytest.mark.parametrize("body", PROGRAMS)
@pytest.mark.sampled(3)
def test_it_compiles_and_replays(body):
    check(body)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("body", ON_TABLES)
def test_a_pandas_table_is_read_natively(body, table):
    check(body, df=TABLES[table])


def test_text_in_a_table_is_a_key():
    body = FOR.format("row in df.itertuples()", "rank[row.team] * row.a", "len(row.team)")
    check(body, df=TABLE, rank={team: i for i, team in enumerate(TEAMS)})


@pytest.mark.parametrize("body", ON_TABLES)
def test_a_change_to_a_table_is_seen(body):
    df = TABLE.copy()
    f = npgrad.value_and_grad(kit.function(body, df=df))
    compiled = npgrad.jit(f)
    for value in 1.0, 2.0:
        df.loc[199, "a"] = value
        kit.agrees(f, X)
        kit.assert_same(compiled(X), f(X))


def test_the_keys_that_a_replay_adds_may_differ():
    body = """
    totals = defaultdict(float)
    for d in DATA:
        totals[int(20 * d * x[0])] += d * x[1]
    return sum([k * v for k, v in totals.items()])
    """
    f = npgrad.value_and_grad(kit.function(body, **NAMES))
    compiled = npgrad.jit(f)
    for x in X, X + 0.001, -X:
        with npgrad.no_compile():
            want = f(x)
        kit.assert_same(compiled(x), want)


def test_a_dict_outgrows_its_hash_table():
    f = kit.function("return len({i * 1024: x[0] * i for i in range(70_000)}) * x[0]")
    assert npgrad.grad(f)(X)[0] == 70_000


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("FRIENDS[7 * i - 90][0]", KeyError),
        ("TABLES['filtered'].a[3 * (i == 150)]", KeyError),
        ("TABLE.a[150 - i]", KeyError),
        ("TABLE.a.iloc[2 * i]", IndexError),
        ("RECORDS[2 * i]['a']", IndexError),
    ],
)
def test_a_missing_item_raises(expression, error):
    f = kit.function(FOR.format("i in range(200)", expression, "0"), **NAMES)
    with pytest.raises(error):
        npgrad.grad(f)(X)


ALIASES = [
    """
    column, s = pd.Series(np.ones(60)), 0.0
    for i, v in column.items():
        column.iloc[min(i + 1, 59)] = v + 1
        s += x[0] * v
    return s
    """,
    """
    df, s = pd.DataFrame({"a": np.ones(60)}), 0.0
    column = df["a"]
    for i, v in enumerate(column):
        if i == 0:
            column.iloc[30:] = 5.0
        s += x[0] * v
    return s
    """,
    """
    a, s = np.ones(60), 0.0
    for i, row in pd.DataFrame({"a": a, "b": np.arange(60)}, copy=False).iterrows():
        a[:] = i
        s += x[0] * row["a"]
        last = row
    return s + (last is row)
    """,
    """
    state, s = SimpleNamespace(a=1.0, b=2.0), 0.0
    fields = vars(state)
    for name in ["a", "b"] * 30:
        fields[name] += x[0]
        s += state.a
    return s
    """,
    FOR.format(
        "k in list(np.array(TEAMS * 3))", "(type(k) is str) + 2 * isinstance(k, np.str_)", 0
    ),
    "flags = pd.Series([True, False] * 30, dtype='category')\n"
    + FOR.format("i in range(60)", "~flags.iloc[i]", 0),
]


@pytest.mark.parametrize("body", ALIASES)
def test_compiling_changes_nothing(body):
    f = kit.function(body, **NAMES)
    kit.agrees(npgrad.value_and_grad(f), X, share=0)
    kit.assert_same(npgrad.value_and_grad(f)(X)[0], f(X))


class Body:
    def __init__(self, position):
        self.position, self.speed = position, np.zeros(2)


ORBITS = """
    bodies = [Body(np.array([i, 1.0]) * x[0]) for i in range(20)]
    first, before = bodies[0].position, bodies[19].position
    {}
    for _ in range(100):
        for a, b in zip(bodies[1:], bodies):
            {}
    return sum([body.position @ body.speed for body in bodies]) + first @ before
"""
IN_PLACE = "a.speed += 0.01 * np.sin(b.position - a.position); a.position += 0.1 * a.speed"
REPLACED = "a.speed = a.speed + np.sin(b.position - a.position); a.position = a.position + a.speed"


@pytest.mark.parametrize("step", [IN_PLACE, REPLACED.replace("+ np", "+ 0.001 * np")])
def test_the_arrays_in_many_objects_change(step):
    f = kit.function(ORBITS.format("", step), Body=Body)
    loops = kit.agrees(npgrad.value_and_grad(f), X, share=0.5)
    assert any(record.native > 90 and record.inner_loops for record in loops.values())
    kit.assert_same(npgrad.jit(npgrad.value_and_grad(f))(X)[0], f(X))


@pytest.mark.parametrize("step", [IN_PLACE, "a.position = b.position; a.speed += a.position"])
@pytest.mark.parametrize(
    "alias",
    ["bodies[3].speed = bodies[4].speed", "bodies[3].speed = bodies[7].position[::-1]", ""],
)
def test_arrays_that_many_objects_share_stay_shared(alias, step):
    f = kit.function(ORBITS.format(alias, step), Body=Body)
    kit.agrees(npgrad.value_and_grad(f), X, share=0)


def test_a_dict_of_arrays_is_written_in_place():
    check("""
    values, s = {team: np.zeros(2) for team in TEAMS}, 0.0
    kept = values["team 3"]
    for home, away, result in GAMES:
        miss = result + x[2] * values[away].sum() - values[home][int(result > 0)]
        values[home][int(result > 0)] += x[0] * miss
        s += miss**2
    return s + kept[0]
    """)


@pytest.mark.parametrize(
    ("head", "term"),
    [
        ("row in df.itertuples()", "(0 if pd.isna(row.gaps) else row.gaps) * row.day.month"),
        ("day, a in df.set_index('day').a.items()", "a * day.weekday() + day.day_of_year"),
        ("team, a in zip(np.array(df.team, str), DATA)", "a * (team == 'team 3')"),
    ],
)
def test_dates_gaps_and_arrays_of_text(head, term):
    df = TABLE.assign(day=pd.date_range("2020-01-01", periods=200), gaps=TABLE.a.where(TABLE.k > 1))
    check(FOR.format(head, term, 0), df=df)


def test_a_row_that_is_used_afterwards_needs_no_new_translation():
    f = kit.function(FOR.format("row in df.itertuples()", "row.a", "row.k"), df=TABLE)
    for _ in range(12):
        kit.agrees(npgrad.value_and_grad(f), X)


@pytest.mark.parametrize("more", ["0", "type(state)().step(1.0)", "isinstance(state, Filter)"])
def test_a_class_that_each_call_defines_anew(more):
    f = kit.function(f"""
    class Filter:
        level = x[1]

        def step(self, d):
            self.level = x[0] * self.level + d
            return self.level

    state, s = Filter(), 0.0
    for d in DATA:
        s += state.step(d) ** 2 + {more}
    return s
    """)
    for scale in np.linspace(1, 1.2, 12):
        kit.agrees(npgrad.value_and_grad(f), scale * X, share=0.7 if more == "0" else 0)


@pytest.mark.parametrize("wrap", [lambda f: f, npgrad.jit], ids=["eager", "jit"])
def test_a_list_that_outlives_the_call_holds_plain_values(wrap):
    def f(x, log):
        y = x
        for i in range(100):
            y = np.sin(y) + x
            log[0].append(y)
            log[1].append(y[0] if i % 2 else i)
        return y[0]

    log, want = ([], []), ([], [])
    f(X, want)
    with warnings.catch_warnings(action="ignore"):  # jit says that it cannot replay the appends.
        wrap(npgrad.grad(lambda x: f(x, log)))(X)
    assert [list(map(type, items)) for items in log] == [list(map(type, items)) for items in want]
    kit.assert_same(log, want)

"""Whole programs: random ones against an interpreter, and the quality of the code for typical ones."""

import operator
import random
import re

import numpy as np
import pytest
from vector_harness import build, each_isa, run

from jitkern.vector import Builder, fma, select, where
from jitkern.vector.scalar import known
from jitkern.x86.listing import disassemble

pytestmark = [each_isa, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

INTEGER_OPERATIONS = [
    operator.add, operator.sub, operator.mul, operator.xor, operator.and_,
    lambda x, y: x + y * 4 + 12, lambda x, y: x + 8, lambda x, y: x * 2**40 + (2**33 + 5),
    lambda x, y: x >> (y & 7),
    lambda x, y: x // (y & 254 | 1), lambda x, y: x % -7, lambda x, y: x % 8 + x // 3, lambda x, y: x,
]  # fmt: skip
VECTOR_OPERATIONS = [
    operator.add,
    operator.sub,
    operator.mul,
    lambda x, y: x * 3 + 1,
    lambda x, y: 5 - y,
    lambda x, y: x,
]


def random_block(rng, depth, size):
    """Return statements as (kind, random numbers, nested blocks)."""
    kinds = [
        "int",
        "vec",
        "fma",
        "where",
        "mask",
        "load",
        "store",
        "select",
        "var",
        "set",
        "set",
        "set",
        "set",
    ] * 2
    kinds += ["loop", "if", "break"] if depth else []
    block = []
    for kind in rng.choices(kinds, k=size):
        nested = [
            random_block(rng, depth - 1, rng.randrange(20)) for _ in range({"loop": 1, "if": 2}.get(kind, 0))
        ]
        block.append((kind, [rng.randrange(1 << 30) for _ in range(4)], nested))
    return block


class Generating:
    """Runs a random program's statements on a builder."""

    fma, where, select = map(staticmethod, (fma, where, select))

    def __init__(self, b, memory):
        self.b, self.memory, self.var, self.break_if = b, memory, b.var, b.break_if

    def read(self, value):
        return value

    def copy(self, value):
        return value.at(value.frozen())

    def load(self, index, spread):
        return (self.b.broadcast if spread else self.b.load)(self.memory + index * 4 + 8, "float32")

    def store(self, index, x):
        self.b.store(self.memory + index * 4, x)

    def loop(self, trips, body):
        with self.b.loop(trips) as i:
            body(i + 0)

    def branch(self, condition, then, otherwise):
        with self.b.if_(condition, rare=len(self.b.code) % 3 == 0):
            then()
        with self.b.else_():
            otherwise()


class Cell:
    def __init__(self, value):
        self.value = value

    def set(self, value):
        self.value = value


class Interpreting:
    """Runs them on NumPy."""

    var, where = Cell, staticmethod(np.where)

    def __init__(self, lanes, memory):
        self.lanes, self.memory = lanes, memory

    def read(self, value):
        return value.value if isinstance(value, Cell) else value

    copy = read

    def fma(self, x, y, z):
        return (x.astype(np.longdouble) * y + z).astype(np.float32)

    def select(self, condition, x, y):
        return x if condition else y

    def load(self, index, spread):
        return self.memory[index + 2 + np.arange(self.lanes) * (not spread)]

    def store(self, index, x):
        self.memory[index : index + self.lanes] = x

    def break_if(self, condition):
        if condition:
            raise StopIteration

    def loop(self, trips, body):
        try:
            for i in range(trips):
                body(np.int64(i))
        except StopIteration:
            pass

    def branch(self, condition, then, otherwise):
        (then if condition else otherwise)()


def execute(m, block, pools, variables, in_loop):
    """Run statements on `m`; `pools` holds the integers, vectors and masks in scope."""
    pools, variables = [list(pool) for pool in pools], list(variables)
    for kind, (p, q, r, s), nested in block:

        def pick(pool, n, pools=pools):  # often the latest value, so that chains form
            return m.read(pools[pool][-1 if n % 3 == 0 else n // 3 % len(pools[pool])])

        def enter(body, counter=(), pools=pools, variables=variables):
            execute(m, body, [[*pools[0], *counter], *pools[1:]], variables, in_loop or bool(counter))

        i, j, x, y, z = pick(0, p), pick(0, q), pick(1, p), pick(1, q), pick(1, r)
        condition = (i & 3 < 2) & (j != 5) if s % 2 else (i > j) | pick(2, r).all()
        if kind == "int":
            pools[0].append(m.copy(INTEGER_OPERATIONS[s % len(INTEGER_OPERATIONS)](i, j)))
        elif kind == "select":
            pools[0].append(m.select(condition, i, pick(0, r)))
        elif kind == "vec":
            pools[1].append(m.copy(VECTOR_OPERATIONS[s % len(VECTOR_OPERATIONS)](x, y)))
        elif kind == "fma":
            pools[1].append(
                m.fma(x, m.load(i & 63, s & 1) if s & 2 else y, m.load(j & 63, False) if s & 4 else z)
            )
        elif kind == "where":
            pools[1].append(m.where(pick(2, s), m.fma(x, y, z) if s & 16 else x - y, z))
        elif kind == "mask":
            pools[2].append((x < y) ^ pick(2, r))
        elif kind == "load":
            pools[1].append(m.load(i & 63, s & 1))
        elif kind == "store":
            m.store(i & 63, y)
        elif kind == "var":
            variables.append((s % 3, m.var(pick(s % 3, p))))
            pools[s % 3].append(variables[-1][1])
        elif kind == "set":
            pool, variable = variables[s % len(variables)]
            variable.set(pick(pool, p * (q & 1)))
        elif kind == "loop":
            m.loop(i & 3, lambda counter, body=nested[0]: enter(body, [counter]))
        elif kind == "if":
            m.branch(condition, lambda body=nested[0]: enter(body), lambda body=nested[1]: enter(body))
        elif in_loop:
            m.break_if(condition)
    return pools


def results(m, block, integers, count):
    vectors = [m.load(np.int64(i), False) for i in range(count)]
    pools = [integers[:count], vectors, [x < 0.1 for x in vectors[: count // 3 + 1]]]
    variables = [(pool, m.var(value)) for pool in range(3) for value in pools[pool][::2]]
    for pool, variable in variables:
        pools[pool].append(variable)
    ints, vecs, masks = (
        [m.read(value) for value in pool[::2]] for pool in execute(m, block, pools, variables, False)
    )
    return ints, vecs + [m.where(mask, vectors[0], 2.0) for mask in masks]


def check_random_program(isa, seed):
    rng, data = random.Random(seed), np.random.default_rng(seed)
    block, count, lanes = random_block(rng, 3, 30), rng.choice([2, 6, 14, 30]), isa.vector_bytes // 4
    memory, integers = data.uniform(-1, 1, 100).astype(np.float32), list(data.integers(-99, 99, 30))
    expected_memory, int_out, vec_out = (
        memory.copy(),
        np.zeros(200, np.int64),
        np.zeros((200, lanes), np.float32),
    )

    def body(b, memory, int_out, vec_out, *integers):
        ints, vecs = results(Generating(b, memory), block, list(integers), count)
        for place, value in enumerate(ints):
            b.store_int(int_out + 8 * place, value)
        for place, value in enumerate(vecs):
            b.store(vec_out + 4 * lanes * place, value)

    run(isa, body, memory, int_out, vec_out, *integers)
    ints, vecs = results(Interpreting(lanes, expected_memory), block, integers, count)
    np.testing.assert_array_equal(int_out[: len(ints)], ints)
    np.testing.assert_array_equal(vec_out[: len(vecs)], vecs)
    np.testing.assert_array_equal(memory, expected_memory)


@pytest.mark.parametrize("seed", range(25))
def test_random_programs_match_an_interpreter(isa, seed):
    check_random_program(isa, seed)


def tile_kernel(isa):
    """A register tile, amid more live values and constants than there are registers."""
    b = Builder(isa)
    left, right, out, depth, *others = b.args(24)
    columns, size = isa.registers // 8, isa.vector_bytes
    scales, sums = [b.broadcast(other, "float32") for other in others], [other * 3 for other in others]
    with b.loop(b.begin, b.end) as i, b.loop(others[0]) as j:
        totals = [[b.var(b.zeros("float32")) for _ in range(columns)] for _ in range(6)]
        a, w = b.var(left + i * 512), b.var(right + j * 512)
        with b.loop(depth):
            weights = [b.load(w + column * size, "float32") for column in range(columns)]
            for row, line in enumerate(totals):
                x = b.broadcast(a + row * 1024, "float32")
                for total, weight in zip(line, weights, strict=True):
                    total.set(fma(x, weight, total))
            a.set(a + 4)
            w.set(w + columns * size)
        for n, total in enumerate(total for line in totals for total in line):
            b.store(out + sums[n % 20], fma(total, scales[n % 20], n + 0.5))
    return b.finish()


def innermost_loop(code):
    lines = [line.split(None, 1) for line in disassemble(code).splitlines()]
    offsets = [int(offset.rstrip(":"), 16) for offset, _ in lines]
    for last, (_, text) in enumerate(lines):
        target = re.search(r"\bj\w+ +(?:short |near )?(\w+?)h?$", text)
        if target and int(target[1], 16) < offsets[last]:
            return [text for _, text in lines[offsets.index(int(target[1], 16)) : last + 1]]


def test_a_tile_has_no_spill_or_move_in_its_inner_loop(isa):
    columns = isa.registers // 8
    assert len(innermost_loop(tile_kernel(isa))) == columns + 6 + 6 * columns + 5


def test_loads_addresses_and_constants_fold(isa):
    b = Builder(isa)
    x, y = b.args(2)
    with b.loop(b.begin, b.end, 16) as i:
        b.load(x, "float32").sqrt()  # dead
        b.store(y + (i + 16) * 4, b.load(x + i * 4 + 64, "float32") * 3 + 1)
    loop = innermost_loop(b.finish())
    assert len(loop) == 6
    assert sum("ptr" in line or "[" in line for line in loop if "lea" not in line) == 2


def test_every_way_out_of_flush_to_zero_restores_the_mode(isa):
    def body(b, x, way):
        with b.loop(1), b.flush_to_zero():
            b.store(x, b.load(x, "float32", lanes=1) * 2)
            b.fail_if(way == 0, 7)
            b.break_if(way == 1)

    kernel = build(isa, body, 2)
    for way in range(3):
        x = np.array([1e-40], np.float32)
        assert kernel(x, way) == (7 if way == 0 else 0)
        assert x[0] == 0
        assert (np.array([1e-40], np.float32) * 2).view(np.int32) != 0


def test_constants_fold_through_comparisons_and_division(isa):
    b = Builder(isa)
    x = b.int(-7)
    folded = x.min(3), x.max(3), *x.divmod(3), select(x > 3, 1, 2), select((x != 3) & (x >= -7), 1, 2)
    assert [known(each) for each in folded] == [-7, 3, -3, 2, 2, 1]


def test_loops_count_as_range_does(isa):
    def body(b, out, start, stop):
        total, halved = b.var(0), b.var(stop)
        with b.loop(start, stop, step) as i:
            total.set(total + i.max(2))
        with b.while_(lambda: ~halved.below(2)):
            halved.set(halved >> 1)
        for place, value in enumerate((total, i, halved)):
            b.store_int(out + 8 * place, value)

    out = np.zeros(3, np.int64)
    for start, stop, step in [(0, 10, 3), (5, 5, 1), (9, 1, -2), (1, 9, -2)]:
        run(isa, body, out, start, stop)
        counted = range(start, stop, step)
        assert list(out) == [sum(max(i, 2) for i in counted), start + step * len(counted), 1]


def test_misuse_is_refused(isa):
    b = Builder(isa)
    with b.if_(b.begin < b.end):
        inner = b.begin * 3
    with pytest.raises(ValueError, match="after the loop or branch"):
        inner + 1
    with pytest.raises(TypeError, match="not known"):
        bool(b.begin < 3)
    with pytest.raises(TypeError, match="must agree"):
        b.zeros("float32") + b.zeros("int32")
    with pytest.raises(TypeError, match="only a variable"):
        b.begin.set(1)

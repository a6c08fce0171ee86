"""Size expressions against plain evaluation."""

import itertools
import operator
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dynshape import ConfigError
from dynshape._sizes import (
    Kind,
    Point,
    Variable,
    actual,
    at_bucket,
    at_least,
    call,
    ceil_divide,
    dim,
    equal,
    exact_quotient,
    expr,
    maximum,
    minimum,
    parse,
    position,
    reserved,
    shrinks,
    spell,
    substitute,
    surely_at_least,
    surely_natural,
)

NAMES = {name: dim(name) for name in ("a", "b")}
GRID = [dict(zip(NAMES, row, strict=True)) for row in itertools.product([*range(8), 61], repeat=2)]

# Each as it builds a size, and as it computes a number.
WRITABLE = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "//": (operator.floordiv, operator.floordiv),
    "%": (operator.mod, operator.mod),
    "min": (minimum, min),
    "max": (maximum, max),
}
OPERATORS = WRITABLE | {
    ">=": (at_least, lambda x, y: int(x >= y)),
    "==": (equal, lambda x, y: int(x == y)),
}


def trees(operators):
    def grown(smaller):
        by_a_number = st.tuples(
            st.sampled_from(["//", "%"]), smaller, st.sampled_from([2, 3, 4, -2])
        )
        return st.tuples(st.sampled_from([*operators]), smaller, smaller) | by_a_number

    return st.recursive(st.sampled_from([*NAMES]) | st.integers(-4, 6), grown, max_leaves=7)


def fold(tree, leaves, side):
    if not isinstance(tree, tuple):
        return leaves.get(tree, tree)
    return OPERATORS[tree[0]][side](*(fold(part, leaves, side) for part in tree[1:]))


def built(tree, leaves=NAMES):
    assume(values(tree))
    return fold(tree, leaves, 0)


def values(tree):
    """Each request at which the tree divides by no zero, with its value there."""
    found = []
    for sizes in GRID:
        try:
            found.append((sizes, fold(tree, sizes, 1)))
        except ZeroDivisionError:
            continue
    return found


@settings(max_examples=500)
@given(trees(OPERATORS))
def test_simplifying_keeps_the_value(tree):
    size = built(tree)
    for sizes, value in values(tree):
        assert Point(sizes)(size) == value


@settings(max_examples=500)
@given(trees(OPERATORS))
def test_nothing_false_is_proved(tree):
    """Each bound is just past the truth, where a proof that is off by one would show."""
    size, known = built(tree), values(tree)
    assert not surely_natural(size - min(value for _, value in known) - 1)
    assert not surely_natural(max(value for _, value in known) - 1 - size)
    if filled := [value for sizes, value in known if all(sizes.values())]:
        assert not surely_at_least(size, min(filled) + 1)


@pytest.mark.parametrize(
    "text", ["a * b", "a - a // 2", "a % 3", "2 - a % 3", "a - min(a, b)", "max(a - 5, 0)"]
)
def test_plain_truths_are_proved(text):
    assert surely_natural(parse(text, NAMES, "test"))


def test_equal_sizes_have_one_form():
    a, b = NAMES.values()
    assert (a + b) * (a - b) == a * a - b * b
    assert ceil_divide(ceil_divide(a, 2), 2) == ceil_divide(a, 4)
    assert (6 * a * b) // (2 * b) == 3 * a
    assert minimum(a, b) == minimum(b, a)
    assert a + 1 - a == 1


@given(trees(OPERATORS), trees(["+", "*", "max"]))
def test_substituting_is_evaluating_in_two_steps(outer, inner):
    replacement = maximum(built(inner), 0)
    size = substitute(built(outer), {Variable("a", Kind.REAL): replacement})
    for sizes, value in values(inner):
        try:
            expected = fold(outer, sizes | {"a": max(value, 0)}, 1)
        except ZeroDivisionError:
            continue
        assert Point(sizes)(size) == expected


@given(trees(OPERATORS))
def test_a_bucket_size_ignores_the_request(tree):
    size = at_bucket(built(tree))
    for bucket, value in values(tree):
        assert Point({"a": 1, "b": 0}, bucket)(size) == value


@given(trees(OPERATORS))
def test_a_vector_holds_the_value_at_each_position(tree):
    vector = Point({"b": 3}).along(built(tree, {"a": position(), "b": dim("b")}), 62)
    assert vector.dtype.kind == np.dtype(int).kind
    for sizes, value in values(tree):
        assert sizes["b"] != 3 or vector[sizes["a"]] == value


@given(trees(OPERATORS), trees(OPERATORS))
def test_exact_quotients(left, right):
    x, y = built(left), built(right)
    assume(y != 0)
    assert exact_quotient(x * y, y) == x
    quotient = exact_quotient(x, y)
    assert quotient is None or quotient * y == x


@settings(max_examples=300)
@given(trees(WRITABLE), st.sampled_from(["a", "x:1", "batch size", "past + 1", "min_b"]))
def test_what_is_spelled_reads_back(tree, name):
    names = {name: dim(name), "b": dim("b")}
    text = spell(built(tree, {"a": dim(name), "b": dim("b")}))
    assume(len(text) <= 400)
    size = parse(text, names, "test")
    for sizes, value in values(tree):
        assert Point({name: sizes["a"], "b": sizes["b"]})(size) == value


@given(st.text("ab01+-*/%(), 'minax", max_size=14))
def test_any_text_is_a_size_or_a_config_error(text):
    try:
        size = parse(text, NAMES, "the setting")
    except ConfigError as error:
        assert str(error).startswith("the setting: ")
    else:
        assert isinstance(Point({"a": 2, "b": 3})(size), int)


@settings(max_examples=200)
@given(trees(WRITABLE))
def test_reserving_keeps_the_value_and_gives_it_room(tree):
    size = built(tree)
    room = reserved(size)
    assert actual(room) == size
    for sizes, value in values(tree):
        assert Point(sizes)(room) == value
        assert value < 0 or Point(sizes)(at_bucket(room)) >= value


@pytest.mark.parametrize(
    ("text", "most"),
    [("20 - a", 20), ("a % 4", 3), ("(4 - a % 4) % 4", 3), ("a - b", 8), ("a % b", 4)],
)
def test_a_size_that_shrinks_is_allocated_by_its_bound(text, most):
    size = parse(text, NAMES, "test")
    assert shrinks(size)
    assert Point({"a": 8, "b": 5})(at_bucket(reserved(size))) == most


@pytest.mark.parametrize("text", ["a - a // 2", "a + (4 - a % 4) % 4", "min(a, 7) * b"])
def test_a_size_that_grows_needs_no_bound(text):
    assert reserved(size := parse(text, NAMES, "test")) == size


def test_threads_that_make_one_atom_get_one_object():
    def make(_):
        start.wait()
        return [dim(f"raced{index}") // 3 for index in range(1500)]

    start, interval = threading.Barrier(4), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(make, range(4))
    finally:
        sys.setswitchinterval(interval)
    assert all(each == first for each in others)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_makes_atoms_though_another_thread_was_making_one():
    def hold():
        with expr._interning:
            held.set()
            done.wait()

    held, done = threading.Event(), threading.Event()
    threading.Thread(target=hold).start()
    held.wait()
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)  # It ends a child that hangs.
        dim("forked")
        os._exit(0)
    done.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_product_with_a_rounded_size_may_pass_64_bits():
    a, b = NAMES.values()
    half = call("floor", call("multiply", a, 0.5))
    assert Point({"a": 2**41, "b": 2**40})(half * b + b * b) == 2**81

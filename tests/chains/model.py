"""What a chain of datasets and a loader should give, on plain lists. It imports nothing of the package.

A row is one number. A step is a function from a `Data` to another, and `test_model.STEPS` pairs it
with the package's. `Data.known` says how much the manual promises of the rows.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice

# From the least to the most: which rows can come; how often each comes; in which order.
VALUES, COUNTS, ORDER = range(3)


class Refused(Exception):
    """The package must refuse this, with these words in its message."""


@dataclass(frozen=True)
class Data:
    rows: Callable[[], Iterator[int]]  # unshuffled, on one lane
    values: frozenset[int]  # all that can come
    indexed: bool = False
    endless: bool = False
    known: int = ORDER  # unshuffled
    known_shuffled: int = COUNTS
    first_pass: tuple[int, ...] = ()  # of endless data: on one lane these come first, in some order
    groups: frozenset[tuple[int, ...]] = (
        frozenset()
    )  # rows that stay together; no two share a value


def finite(rows, **facts):
    return Data(lambda: iter(rows), frozenset(rows), **facts)


def with_rows(data, rows, **facts):
    return replace(data, rows=lambda: iter(rows), values=frozenset(rows), **facts)


def expanded(data, fn, **facts):
    """Each row replaced by the list that `fn` gives."""

    def of(rows):
        return chain.from_iterable(map(fn, rows))

    values = frozenset(of(data.values))
    rows = (lambda: of(data.rows())) if values else (lambda: iter(()))
    kept = frozenset(tuple(of(group)) for group in data.groups) - {()}
    facts |= {"first_pass": tuple(of(data.first_pass)), "groups": kept}
    return replace(data, rows=rows, values=values, **facts)


def changed(row):
    return 3 * row + 1


def accepts(row, modulus):
    return row % modulus != 0


def children(row, most):
    return [4 * row + i for i in range((row + 1) % (most + 1))]


def map_(data):
    return expanded(data, lambda row: [changed(row)])


def unchanged(data):
    return data


def filter_(data, modulus):
    def kept(row):
        return [row] if accepts(row, modulus) else []

    return expanded(data, kept, indexed=False)


def flat_map(data, most):
    """Its buffer mixes the ends of passes."""
    data = expanded(data, lambda row: children(row, most), indexed=False)
    return replace(data, first_pass=())


def groups(data, size):
    data = replace(data, groups=data.groups or frozenset((row,) for row in data.values))
    data = expanded(data, lambda row: [row] * size, indexed=False)
    return replace(data, first_pass=())


def _cut_between_groups(data, count):
    """A cut that may fall within a group leaves nothing to check of them."""
    sizes = set(map(len, data.groups))
    is_between = len(sizes) == 1 and count % min(sizes) == 0
    return data if is_between else replace(data, groups=frozenset())


def _cut(data, rows):
    """A part of the unshuffled rows of finite data, which a shuffle then mixes."""
    if data.known == ORDER:
        return with_rows(data, list(data.rows())[rows], known_shuffled=COUNTS)
    return replace(data, known=VALUES, known_shuffled=VALUES)


def take(data, count):
    data = _cut_between_groups(data, count)
    if not data.endless:
        return _cut(data, slice(count))
    rows = list(islice(data.rows(), count))
    known = ORDER if data.known == ORDER else VALUES
    facts = {"known": known, "known_shuffled": VALUES, "first_pass": ()}
    return replace(data, rows=lambda: iter(rows), endless=False, **facts)


def skip(data, count):
    data = _cut_between_groups(data, count)
    if not data.endless:
        return _cut(data, slice(count, None))
    return replace(data, rows=lambda: islice(data.rows(), count, None), first_pass=())


def pack(data, split):
    """Packed into rows of tokens, and unpacked again. Only `split` keeps the order."""
    known = data.known if split else min(data.known, VALUES if data.endless else COUNTS)
    return replace(data, indexed=False, known=known, first_pass=())


def repeat(data):
    if data.endless:
        return data
    rows = tuple(data.rows())
    sure = min(data.known, data.known_shuffled) >= COUNTS
    facts = {"indexed": False, "endless": True, "first_pass": rows if sure else ()}
    known = ORDER if data.known == ORDER else VALUES
    return replace(data, rows=lambda: cycle(rows), known=known, known_shuffled=VALUES, **facts)


def repeat_finitely(data, count):
    if data.endless:
        raise Refused("endless")
    rows = list(data.rows()) * count
    return replace(data, rows=lambda: iter(rows), indexed=False)


def subset(data, stride):
    if not data.indexed:
        raise Refused("is a stream")
    return with_rows(data, list(data.rows())[::-stride])


def concat(data, other):
    if not data.indexed:
        raise Refused("is a stream")
    return with_rows(data, [*data.rows(), *other])


def mix(data, other, weight):
    """The manual promises even shares, and not which source a draw goes to."""
    first = repeat(data).rows

    def rows():
        mine, others = first(), cycle(other)
        while True:
            yield from islice(mine, weight)
            yield next(others)

    values = data.values | frozenset(other)
    return Data(rows, values, endless=True, known=VALUES, known_shuffled=VALUES)


def sampled(data, order):
    if not data.indexed:
        raise Refused("needs a dataset with indices")
    rows = list(data.rows())
    return with_rows(data, [rows[i] for i in order])


def batches(rows, size, drop_last):
    """The global batches."""
    found = [rows[i : i + size] for i in range(0, len(rows), size)]
    return [batch for batch in found if len(batch) == size or not drop_last]


def check(data, got, size, drop_last, shuffle, lanes):
    """`got` has the global batches of an epoch, or the first ones of endless data. With `size=None`,
    buckets have cut and ordered them."""
    rows = list(chain.from_iterable(got))
    known = data.known_shuffled if shuffle else data.known
    assert set(rows) <= data.values
    if data.endless:
        if size:
            _check_endless(data, got, size, known, lanes)
    elif size is None:
        assert known == VALUES or Counter(rows) == Counter(data.rows())
    elif known >= COUNTS:
        expected = batches(list(data.rows()), size, drop_last)
        assert list(map(len, got)) == list(map(len, expected))
        assert Counter(rows) <= Counter(data.rows())
        assert known < ORDER or lanes > 1 or got == expected
    if data.groups and size:
        _check_groups(rows, data.groups)


def _check_endless(data, got, size, known, lanes):
    rows = list(chain.from_iterable(got))
    assert {len(batch) for batch in got} == {size}
    if lanes == 1 and known == ORDER:
        assert rows == list(islice(data.rows(), len(rows)))
    if lanes == 1:
        assert Counter(rows[: len(data.first_pass)]) <= Counter(data.first_pass)


def _check_groups(rows, groups):
    by_first = {group[0]: list(group) for group in groups}
    while rows:
        group = by_first.get(rows[0])
        assert group and rows[: len(group)] == group[: len(rows)], f"a group is torn at {rows}"
        rows = rows[len(group) :]

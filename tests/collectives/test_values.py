"""What collectives return, on each kind of layout."""

import collections
import hashlib

import ml_dtypes
import numpy as np
import pytest
from collectives.layouts import assert_next_round_is_clean, attempt, launch

from tfcluster import GroupMismatch

Pair = collections.namedtuple("Pair", "left right")
# Nothing, less than a member each, one slot, several chunks that are cut unevenly.
SIZES = [0, 1, 3, 1000, 70_001, 1_300_003]


@pytest.fixture(scope="module", params=["a", "aaa", "abc", "abba", "aba"])
def cluster(request, tf_cluster_factory):
    with launch(tf_cluster_factory, request.param) as cluster:
        cluster.layout, cluster.size = request.param, len(request.param)
        yield cluster


def noise(rank, size, dtype="float32"):
    return (np.random.default_rng([rank, size]).normal(size=size) * 20).astype(dtype)


def test_each_op_is_right_and_gives_the_same_bits_everywhere_and_again(cluster):
    def reduce(task):
        group, digest = task.group(), hashlib.sha256()
        for size in SIZES:
            everyone = np.stack([noise(rank, size) for rank in range(group.size)])
            for op in ("sum", "mean", "min", "max"):
                found = group.all_reduce(everyone[group.rank], op)
                assert found.dtype == np.float32
                np.testing.assert_allclose(found, getattr(everyone, op)(0), atol=1e-4)
                digest.update(found)
        return digest.hexdigest()

    assert len({*cluster.run(reduce), *cluster.run(reduce)}) == 1


def test_dtypes(cluster):
    def reduce(task):
        group = task.group()
        for dtype in ["int8", "uint16", "int32", "int64", "float64", "complex64", ">f4"]:
            for size in (5, 200_000):
                total = group.all_reduce(np.arange(size).astype(dtype))
                np.testing.assert_array_equal(total, np.arange(size).astype(dtype) * group.size)
                assert total.dtype == np.dtype(dtype).newbyteorder("=")
        first = group.rank == 0
        return (
            group.all_reduce(first),
            group.all_reduce(first, "min"),
            group.all_reduce(group.rank, "mean"),
            group.all_reduce(2**60 + 1),
        )

    size = cluster.size
    assert cluster.run(reduce) == [(1, size == 1, (size - 1) / 2, (2**60 + 1) * size)] * size


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_summed_in_float32(cluster, dtype):
    def reduce(task):
        group = task.group()
        for size in (4, 1_100_000):
            # In half precision the 1s would be rounded away, and the large values overflow.
            large = 2 / float(ml_dtypes.finfo(dtype).eps)
            total = group.all_reduce(np.full(size, 1 if group.rank else large, dtype))
            assert total.dtype == dtype
            assert (total == dtype(large + group.size - 1)).all()
            mean = group.all_reduce(np.full(size, 49152, dtype), "mean")
            assert (mean == dtype(49152)).all()

    cluster.run(reduce)


def test_compression_rounds_only_float32_and_only_between_hosts(cluster):
    def reduce(task):
        group, value = task.group(), noise(task.rank, 700_001)
        exact = group.all_reduce([value, value.astype("float64")], "mean")
        found = group.all_reduce([value, value.astype("float64")], "mean", compression="bfloat16")
        np.testing.assert_array_equal(found[1], exact[1])
        return np.abs(found[0] - exact[0]).max(), hashlib.sha256(found[0]).digest()

    ((error, _),) = set(cluster.run(reduce))
    assert 0 < error < 0.5 if len(set(cluster.layout)) > 1 else error == 0


def test_a_nested_value_takes_one_round(cluster):
    def reduce(task):
        group = task.group()
        items = [("b", [np.ones((2, 0)), (1, None)]), ("a", Pair(np.eye(3)[::2].T, np.float32(2)))]
        group.all_reduce(0)
        communicator = group._member._terminator.communicator
        before = communicator.round
        total = group.all_reduce(dict(items[::-1] if group.rank % 2 else items))
        return total, communicator.round - before

    for total, rounds in cluster.run(reduce):
        assert rounds == 1
        assert total["b"][0].shape == (2, 0)
        assert total["b"][1] == (cluster.size, None)
        np.testing.assert_array_equal(total["a"].left, np.eye(3)[::2].T * cluster.size)
        assert total["a"].right == 2 * cluster.size
        assert type(total["a"].right) is np.float32


def test_a_broadcast_copies_from_any_root(cluster):
    def share(task):
        group = task.group()
        for root in range(group.size):
            for size in SIZES:
                value = {"w": noise(root, size), "step": root}
                found = group.broadcast(value if group.rank == root else None, root)
                np.testing.assert_equal(found, value)
                assert not np.shares_memory(found["w"], value["w"])
            assert group.broadcast(group.rank, root=root) == root

    cluster.run(share)


def test_an_all_gather_takes_any_lengths(cluster):
    def gather(task):
        group = task.group()
        for size in SIZES:
            values = [[noise(r, size * r * 2).reshape(-1, 2), r] for r in range(group.size)]
            np.testing.assert_equal(group.all_gather(values[group.rank]), values)

    cluster.run(gather)


def test_a_returned_array_never_changes(cluster):
    def keep(task):
        group = task.group()
        calls = group.all_reduce, group.broadcast, lambda x: group.all_gather(x)[-1]
        for size in (10, 400_000):
            for call in calls:
                kept = [call(np.full(size, n, "float32"))[1:] for n in range(4)]
                scale = group.size if call == group.all_reduce else 1
                assert [set(each) for each in kept] == [{n * scale} for n in range(4)]

    cluster.run(keep)


def test_tensors_give_tensors_also_in_a_function(cluster):
    def run(task):
        import tensorflow as tf

        group = task.group()

        def step(x):
            total = group.all_reduce({"x": x, "none": None}, "mean")["x"]
            for _ in tf.range(2):
                total = group.all_reduce(total)
            return total, group.broadcast(x), tf.concat(group.all_gather(x[: group.rank]), 0)

        compiled, results = tf.function(step), []
        for call, shift in [(step, 0), (compiled, 0), (compiled, 1)]:
            found = call(tf.fill([4], group.rank + shift + 0.0))
            assert all(map(tf.is_tensor, found))
            results.append([each.numpy().tolist() for each in found])
        return results

    size = cluster.size

    def expected(shift):
        gathered = [rank + shift for rank in range(size) for _ in range(rank)]
        return [[((size - 1) / 2 + shift) * size**2] * 4, [shift] * 4, gathered]

    assert cluster.run(run) == [[expected(0), expected(0), expected(1)]] * size


@pytest.mark.parametrize(
    ("usual", "odd", "sides"),
    [
        (lambda g: g.all_reduce(1), lambda g: g.all_reduce(1, "max"), ['op="sum"', 'op="max"']),
        (lambda g: g.all_reduce(1), lambda g: g.all_gather(1), ["all_reduce", "all_gather"]),
        (lambda g: g.all_reduce(1), lambda g: g.all_reduce(1.0), ["int64", "float64"]),
        (
            lambda g: g.all_reduce(np.ones(3)),
            lambda g: g.all_reduce(np.ones(900_000)),
            ["(3,)", "(900000,)"],
        ),
        (lambda g: g.all_reduce({"a": 1}), lambda g: g.all_reduce({"b": 1}), ['["a"]', '["b"]']),
        (lambda g: g.broadcast(1), lambda g: g.broadcast(1, root=1), ["root=0", "root=1"]),
        (
            lambda g: g.all_gather([np.ones((1, 2))]),
            lambda g: g.all_gather([np.ones((1, 3))]),
            ["x[0]", "(n, 2)", "(n, 3)"],
        ),
    ],
)
def test_members_that_disagree_are_all_told_both_sides(cluster, usual, odd, sides):
    if cluster.size == 1:
        assert cluster.run(lambda task: usual(task.group()) is not None) == [True]
        return
    errors = cluster.run(lambda task: attempt(odd if task.rank == 1 else usual, task.group()))
    assert {type(error) for error in errors} == {GroupMismatch}
    (text,) = set(map(str, errors))
    assert [side for side in ["worker:0", "worker:1", *sides] if side not in text] == []
    assert_next_round_is_clean(cluster)


def test_bad_input_is_refused(cluster):
    def misuse(task):
        group, looped = task.group(), []
        looped.append(looped)
        for call, kind, text in [
            (lambda: group.all_reduce("text"), TypeError, "not a str"),
            (lambda: group.all_reduce(np.array(["a"])), TypeError, "dtype"),
            (lambda: group.all_reduce(np.ma.array([1])), TypeError, "MaskedArray"),
            (lambda: group.all_reduce(1j, "max"), TypeError, "no order"),
            (lambda: group.all_reduce(1, "product"), ValueError, "op must be"),
            (lambda: group.all_reduce(looped), ValueError, "contains itself"),
            (lambda: group.all_reduce(1, timeout=-1), ValueError, "timeout"),
            (lambda: group.broadcast(1, root=group.size), ValueError, "root must be"),
            (lambda: task.group(among=[]), ValueError, "cannot be in group"),
        ]:
            with pytest.raises(kind, match=text):
                call()

    cluster.run(misuse)
    assert_next_round_is_clean(cluster)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["aa", "ab"])
def test_more_than_two_gibibytes(tf_cluster_factory, layout):
    def reduce(task):
        value = np.zeros(2**31 + 1000, np.uint8)
        value[-1] = 3
        total = task.group().all_reduce(value)
        found = int(total[-1]), np.count_nonzero(total)
        del total
        return found, int(task.group().broadcast(value)[-1])

    with launch(tf_cluster_factory, layout) as cluster:
        assert cluster.run(reduce) == [((6, 1), 3)] * 2

"""What a ps has no memory for. No test here fills more than some hundred MB."""

import resource

import psutil
import pytest
from sync.harness import outcome

from tfcluster.errors import TFClusterError
from tfcluster.sync import capacity

MB = 1 << 20


def leave_room(server, nbytes):
    """Limits the address space, so that an allocation fails and the kernel kills nothing."""
    process = psutil.Process(server.pid)
    limit = resource.RLIM_INFINITY if nbytes is None else process.memory_info().vms + nbytes
    process.rlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def create(task, nbytes):
    return task.variable("v", shape=nbytes, dtype="uint8").shape


def test_a_variable_beyond_the_hosts_memory_is_refused_before_any_is_filled(start):
    cluster = start(ps=2, worker=1)
    (worker,) = cluster.clients
    worker.run(lambda task: task.variable("first", 0).name)
    for server in cluster.ps:
        leave_room(server, 2000 * MB)  # in case the check fails
    for nbytes in 2 * psutil.virtual_memory().total + psutil.swap_memory().total, 10**18:
        error = worker.run(outcome, create, nbytes)
        assert isinstance(error, TFClusterError)
        assert 'no memory for variable "v": ps:0, ps:1 would need' in str(error)
    assert worker.run(create, 10) == (10,)


def test_an_update_that_has_no_room_for_its_copy_is_refused(start):
    def scenario(task):
        capacity.CHECKED_BYTES, capacity._most_memory = MB, lambda _: 3 * MB
        variable = task.variable("v", shape=2 * MB, dtype="uint8")
        variable.scatter_add([0], 1)
        return str(outcome(task, lambda _: variable.assign_add(1))), int(variable.read().sum())

    ((error, total),) = start(worker=1).run(scenario)
    assert 'no memory for an operation on variable "v": ps:0 would need' in error
    assert total == 1


@pytest.mark.parametrize(
    ("reports", "most"),
    [
        ([""], None),
        (["MemAvailable:   8 kB\nSwapFree:  2 kB\nVmRSS:\t 1 kB\nmax"], 11 * 1024),
        (["MemAvailable:   8 kB\nVmRSS:\t 1 kB\n9223372036854771712"] * 2, 10 * 1024),
        (["MemAvailable:   8 kB\nSwapFree:  0 kB\nVmRSS:\t 1 kB\n4096"], 4096),
    ],
)
def test_the_estimate_counts_swap_the_servers_own_memory_and_a_containers_limit(reports, most):
    assert capacity._most_memory(reports) == most


@pytest.fixture
def tight(start):
    """A cluster whose ps takes each block from the kernel, and so meets its limit at once."""

    def one_large_block_each(task):
        from tfcluster.sync import layout

        layout.BLOCK_BYTES, capacity.CHECKED_BYTES = 80 * MB, float("inf")

    cluster = start(worker=2)
    cluster.run(one_large_block_each)
    return cluster


def test_a_failed_allocation_is_named_and_frees_what_was_made(tight):
    worker, server = tight["worker:0"], tight["ps:0"]
    worker.run(lambda task: task.variable("warm", shape=MB, dtype="uint8").delete())
    leave_room(server, 300 * MB)
    error = worker.run(outcome, create, 800 * MB)
    assert 'no memory for variable "v": ps:0 could not allocate memory' in str(error)
    assert worker.run(create, 160 * MB) == (160 * MB,)


def test_an_update_that_finds_memory_for_some_blocks_only_is_never_seen_so_or_doubled(tight):
    def prepare(task):
        from tfcluster.sync.split_store import SplitStore

        task.v, commit = task.variable("v", shape=240 * MB, dtype="uint8"), SplitStore._commit
        task.v.assign_add(1)
        task.snapshot = task.state.snapshot()
        task.snapshot.__enter__()  # so that each block is copied when it is next written

        def commit_with_room_for_one_block(*arguments):
            SplitStore._commit = commit
            leave_room(task.ps, 120 * MB)
            return commit(*arguments)

        SplitStore._commit = commit_with_room_for_one_block

    def ends(task, consistent):
        return task.variable("v", consistent=consistent).gather([0, 100 * MB, 200 * MB]).tolist()

    writer, reader = tight.clients
    writer.run(lambda task, pid: setattr(task, "ps", psutil.Process(pid)), tight["ps:0"].pid)
    reader.run(lambda task: task.variable("warm", 0).name)
    writer.run(prepare)
    assert "no memory" in str(writer.run(outcome, lambda task: task.v.assign_add(1)))
    assert "no memory" in str(reader.run(outcome, ends, True))
    leave_room(tight["ps:0"], None)
    assert reader.run(ends, True) == [2, 2, 2]

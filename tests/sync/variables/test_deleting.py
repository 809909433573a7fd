"""Listing and deleting variables."""

import threading

import numpy as np
import pytest
from effort import scaled
from sync.harness import outcome
from waiting import until

from tfcluster import VariableDeleted

SIZES = {"scalar": (), "small": (30,), "sharded": (40_000,), "large": (140_000,)}


@pytest.fixture
def cluster(reuse):
    return reuse(ps=2, shared_memory=True)


def uses_of(variable):
    uses = [variable.read, lambda: variable.assign(1), lambda: variable.assign_add(1)]
    uses.append(lambda: variable.add_and_read(1))
    if variable.shape:
        return [*uses, lambda: variable.gather([0]), lambda: variable.scatter_update([0], 1)]
    return [*uses, variable.fetch_add, lambda: variable.compare_and_set(0, 1)]


@pytest.mark.parametrize("kind", SIZES)
def test_old_handles_say_so_and_never_reach_a_new_variable_of_that_name(cluster, kind):
    def open_old(task):
        task.old = [
            task.variable(kind, shape=SIZES[kind], dtype="int32", consistent=consistent)
            for consistent in (True, False)
        ]
        task.old[0].assign_add(1)

    def use_old(task):
        errors = [outcome(task, lambda _, use=use: use()) for v in task.old for use in uses_of(v)]
        assert all(isinstance(error, VariableDeleted) for error in errors), errors
        task.old[0].delete()
        return str(errors[0])

    first, second = cluster.clients
    cluster.run(open_old)
    first.run(lambda task: task.old[0].delete())
    assert kind not in second.run(lambda task: task.state.variables())
    assert f'worker:1 cannot use variable "{kind}": it was deleted.' in second.run(use_old)
    first.run(lambda task: task.variable(kind, [0.5]).name)
    cluster.run(use_old)
    assert cluster.run(lambda task: task.variable(kind).read().tolist()) == [[0.5]] * 2


@pytest.mark.parametrize("kind", ["small", "sharded", "large"])
def test_a_deletion_amid_updates_leaves_no_block_behind(cluster, kind):
    def scenario(task):
        for _ in range(scaled(3, 5)):
            variable = task.variable("raced", shape=SIZES[kind], dtype="int32")
            ended = []

            def assign(variable=variable, ended=ended):
                while (error := outcome(task, lambda _: variable.assign(1))) is None:
                    pass
                ended.append(type(error))

            threads = [threading.Thread(target=assign) for _ in range(3)]
            for thread in threads:
                thread.start()
            until(lambda variable=variable: variable.read().any())
            variable.delete()
            for thread in threads:
                thread.join()
            assert ended == [VariableDeleted] * 3
            assert not any(exists(task, block) for block in variable._store.layout.blocks)

    cluster["worker:0"].run(scenario)


def exists(task, block):
    import tensorflow as tf

    from tfcluster.sync.rpc import graph
    from tfcluster.sync.rpc.link import string

    def plan():
        handle = graph.feed(tf.string)
        return [handle], [tf.raw_ops.VarIsInitializedOp(resource=graph.resource(handle))]

    servers = task.state._open().servers
    link = servers.links[block.server]
    handle = string(link.handle(block.name))
    return servers.call(link, lambda thread: link.run(thread, (plan,), handle), servers.deadline())[
        0
    ]


def test_a_creation_that_was_interrupted_on_a_frozen_server_leaves_no_block(reuse, tmp_path):
    def create(task):
        from tfcluster.sync.variables.storage.sharded_store import ShardedStore

        def noted(store, *arguments):
            task.blocks = store.layout.blocks
            (tmp_path / "uploading").touch()
            upload(store, *arguments)

        upload = ShardedStore.create
        task.patch.setattr(ShardedStore, "create", noted)
        task.variable("v", np.ones(40_000))

    def left(task):
        until(lambda: not task.state._open().servers.unsettled)
        task.state._open().servers.threads.drain(30)
        return [block for block in task.blocks if exists(task, block)], task.state.variables()

    cluster = reuse(ps=2, worker=1, shared_memory=True)
    cluster.run(lambda task: task.variable("warm", np.ones(40_000)).delete())
    cluster["ps:1"].pause()
    creating = cluster["worker:0"].submit(outcome, create)
    until((tmp_path / "uploading").exists)
    cluster["worker:0"].interrupt()
    assert isinstance(creating.result(), KeyboardInterrupt)
    cluster["ps:1"].resume()
    assert cluster.run(left) == [([], {})]


@pytest.mark.parametrize("next_use", ["list", "open"])
def test_a_deletion_whose_task_was_killed_is_completed(reuse, tmp_path, next_use):
    def delete_halfway(task):
        from tfcluster.sync.variables.storage.sharded_store import ShardedStore

        ShardedStore.destroy = lambda *_: ((tmp_path / "marked").touch(), threading.Event().wait())
        task.variable("v").delete()

    def use(task):
        if next_use == "list":
            assert task.state.variables() == {}
        else:
            assert task.variable("v", 5).read() == 5
        assert not any(exists(task, block) for block in task.old._store.layout.blocks)
        return outcome(task, lambda task: task.old.assign(1))

    cluster = reuse(ps=2, peer_updates=False, shared_memory=True)
    killed, other = cluster.clients
    other.run(lambda task: setattr(task, "old", task.variable("v", np.zeros(40_000))))
    killed.submit(delete_halfway)
    until((tmp_path / "marked").exists)
    killed.kill()
    assert isinstance(other.run(use), VariableDeleted)


def test_tasks_and_visitors_list_the_users_variables_only(tf_cluster):
    def make(task):
        import tensorflow as tf

        task.variable("b", 0), task.variable("a", 0), task.variable("gone", 0).delete()
        task.share([tf.Variable(1.0)], among=task.name)
        return task.variables()

    assert tf_cluster.run(make, on="worker:0") == [["a", "b", "model", "model/layout"]]

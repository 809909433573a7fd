"""What the clients of these tests do with `task.q`, their handle on the test's queue."""

import uuid

from waiting import until


def open_new(cluster, capacity=1000):
    """The name is new, since a reused server keeps the queues of earlier tests."""
    name = uuid.uuid4().hex[:8]
    cluster.run(open_queue, name, capacity)
    return name


def open_queue(task, name, capacity):
    task.q = task.state.queue(name, capacity)


def put(task, item, timeout=None):
    task.q.put(item, timeout)


def get(task, timeout=None):
    return task.q.get(timeout)


def close(task):
    task.q.close()


def drain(queue):
    return [queue.get(0) for _ in range(len(queue))]


def waiting_tasks(queue):
    """Those on the server's lists, in their order."""
    from tfcluster.sync.queues import waiters

    servers = queue._store._servers
    view = waiters.look(servers, queue._store._record, servers.deadline())
    return [waiters.owner_of(each).task for side in view.waiters.values() for each in side]


def start_waiting(cluster, name, function, *args):
    """Returns the call once it is on the server's list. worker:0 must be idle."""
    call = cluster[name].submit(function, *args)
    cluster["worker:0"].run(lambda task: until(lambda: name in waiting_tasks(task.q)))
    return call

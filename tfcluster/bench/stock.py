"""Plain TensorFlow graphs, for the contenders that use nothing of tfcluster's."""

import contextlib
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from tfcluster.bench.payload import ALIGNMENT
from tfcluster.bench.units import readable
from tfcluster.errors import SpecError
from tfcluster.sync.values.arrays import Array

if TYPE_CHECKING:
    from tfcluster.task.handle import Task

_LARGEST_TENSOR = 2_000_000_000  # a message holds under 2 GiB, and a larger one aborts the process


def check_tensor(size: int, advice: str) -> None:
    if size > _LARGEST_TENSOR:
        raise SpecError(
            f"size: Stock TensorFlow cannot send {readable(size, 'B')} as one tensor, and the "
            f"limit is {readable(_LARGEST_TENSOR, 'B')}. {advice}"
        )


def config() -> Any:
    """Runs a graph as it is written: nothing is folded into a constant, merged or dropped."""
    import tensorflow as tf

    proto = tf.compat.v1.ConfigProto()
    proto.graph_options.rewrite_options.disable_meta_optimizer = True
    proto.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return proto


@contextlib.contextmanager
def session_on(task: "Task", remote: bool) -> Iterator[Any]:
    """A session and a new default graph, in this process alone or on the server of ps:0."""
    import tensorflow as tf

    proto, target = config(), ""
    if remote:
        target = f"grpc://{task.cluster_spec['ps'][0]}"
        proto.device_filters.append("/job:ps")
    with (
        tf.Graph().as_default(),
        tf.device(ps_device(0) if remote else "/device:CPU:0"),
        tf.compat.v1.Session(target, config=proto) as session,
    ):
        yield session


def ps_device(index: int) -> str:
    return f"/job:ps/task:{index}/device:CPU:0"


def own_device(task: "Task") -> str:
    return f"/job:{task.job}/task:{task.index}/device:CPU:0"


def zeros(name: str, shape: tuple[int, ...], dtype: str = "float32") -> Any:
    """A variable on the current device. Sessions on one server share it by its name."""
    import tensorflow as tf

    return tf.Variable(tf.fill(shape, tf.zeros((), dtype)), name=name)


def holding(session: Any, name: str, value: Array) -> Any:
    """A variable that is set through a feed, since a constant would have to fit in the graph."""
    import tensorflow as tf

    fed = tf.compat.v1.placeholder(value.dtype, value.shape)
    variable = tf.Variable(fed, name=name)
    session.run(variable.initializer, {fed: value})
    return variable


def add(variable: Any, value: Any) -> Any:
    """The operation alone. Reading the sum too would make the next addition copy it."""
    return variable.assign_add(value, read_value=False)


def shards(length: int, count: int) -> list[slice]:
    """Nearly equal parts of a float32 vector, each aligned. A short one has fewer parts."""
    unit = ALIGNMENT // 4
    cuts = sorted({length * i // count // unit * unit for i in range(count)} | {length})
    return [slice(*pair) for pair in pairwise(cuts)]

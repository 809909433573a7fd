"""A server in a fresh interpreter, as people start one by hand. For the `startup` benchmark."""

import signal
from typing import Any

READY = "the server is ready"
ANSWER = "the server answers"
CHECK_SIGNAL = signal.SIGUSR1
"""Makes the server run an op. It waits for this, since its memory is measured while it is idle."""


def square_on(server: Any, index: int) -> int:
    import tensorflow as tf

    device = f"/job:ps/task:{index}"
    config = tf.compat.v1.ConfigProto(device_filters=[device])
    with tf.Graph().as_default(), tf.device(device):
        fed = tf.compat.v1.placeholder(tf.int64)
        with tf.compat.v1.Session(server.target, config=config) as session:
            return int(session.run(fed * fed, {fed: index + 2}))


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [CHECK_SIGNAL])  # before TensorFlow starts its threads
    import tensorflow as tf

    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    server = tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id)
    print(READY, flush=True)
    signal.sigwait([CHECK_SIGNAL])
    print(f"{ANSWER} {square_on(server, resolver.task_id)}.", flush=True)
    server.join()


if __name__ == "__main__":
    main()

"""tf.compat.v1 between-graph replication: tfcluster run configs/between_graph.yaml

Each worker builds its own graph around variables that live on the ps, and trains at its own pace.
"""

import argparse
import time

import digits_data
import numpy as np
import tensorflow.compat.v1 as tf

STEPS = 1000  # of all workers together
BATCH = 128


def train(cluster, server, index):
    (train_x, train_y), (held_out_x, held_out_y) = digits_data.load()
    device = f"/job:worker/task:{index}"

    with tf.device(tf.train.replica_device_setter(worker_device=device, cluster=cluster)):
        tf.set_random_seed(0)
        x = tf.placeholder(tf.float32, [None, 64])
        y = tf.placeholder(tf.int32, [None])
        hidden = tf.nn.relu(dense("hidden", x, 128))
        logits = dense("logits", hidden, 10)
        loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
        global_step = tf.train.get_or_create_global_step()
        rate = tf.train.cosine_decay(0.01, global_step, STEPS)
        update = tf.train.AdamOptimizer(rate).minimize(loss, global_step)
        initialize = tf.global_variables_initializer()
        uninitialized = tf.report_uninitialized_variables()

    # Without filters a session waits for every task, even a worker that has already finished.
    config = tf.ConfigProto(device_filters=["/job:ps", device])
    with tf.Session(server.target, config=config) as session:
        if index == 0:
            session.run(initialize)
        # MonitoredTrainingSession does this too, but looks only every 30 seconds.
        while session.run(uninitialized).size:
            time.sleep(0.05)

        random = np.random.default_rng(index)
        step, own_steps = session.run(global_step), 0
        while step < STEPS:
            rows = random.integers(len(train_x), size=BATCH)
            _, step = session.run([update, global_step], {x: train_x[rows], y: train_y[rows]})
            own_steps += 1
        print(f"ran {own_steps} steps", flush=True)

        if index == 0:
            digits_data.report(session.run(logits, {x: held_out_x}), held_out_y)


def dense(name, inputs, units):
    kernel = tf.get_variable(f"{name}/kernel", [inputs.shape[1], units])
    bias = tf.get_variable(f"{name}/bias", [units], initializer=tf.zeros_initializer())
    return inputs @ kernel + bias


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job_name", choices=["ps", "worker"], required=True)
    parser.add_argument("--task_index", type=int, required=True)
    parser.add_argument("--ps_hosts", required=True)
    parser.add_argument("--worker_hosts", required=True)
    flags = parser.parse_args()

    tf.disable_eager_execution()
    cluster = tf.train.ClusterSpec(
        {"ps": flags.ps_hosts.split(","), "worker": flags.worker_hosts.split(",")}
    )
    server = tf.train.Server(cluster, job_name=flags.job_name, task_index=flags.task_index)
    if flags.job_name == "ps":
        server.join()  # Never returns. The launcher stops the ps once the workers are done.
    else:
        train(cluster, server, flags.task_index)


if __name__ == "__main__":
    main()

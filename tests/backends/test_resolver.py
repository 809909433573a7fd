"""The launching process as a coordinator. Only addresses matter, so ssh stands for all."""

import json
import sys


def test_the_launching_process_coordinates_a_strategy(sshd, program, script):
    script("""
        import tensorflow as tf, tfcluster
        with tfcluster.launch(ps=1, worker=1, **json.loads(sys.argv[1])) as cluster:
            strategy = tf.distribute.ParameterServerStrategy(cluster.resolver())
            coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
            with strategy.scope():
                weight = tf.Variable(0.0)
            targets, rate = tf.fill([1000], 3.0), tf.constant(0.5)
            data = lambda: tf.data.Dataset.from_tensor_slices(targets)
            batches = iter(coordinator.create_per_worker_dataset(data))
            step = tf.function(lambda it, rate: weight.assign_sub(rate * (weight - next(it))) + 0)
            for _ in range(30):
                last = coordinator.schedule(step, (batches, rate))
            print(f"learnt {float(last.fetch()):.2f} on {weight.device}", flush=True)
            steps = tf.Variable(5)
            read = tf.function(lambda: steps + 0)
            print("read", coordinator.schedule(read).fetch(), flush=True)
    """)
    settings = {**sshd.settings(), "hosts": ["b"]}
    run = program(*sshd.prefix, sys.executable, "script.py", json.dumps(settings))
    assert "learnt 3.00 on /job:ps" in run.finish(seconds=200).screen
    assert "read 5" in run.screen  # which a worker has fetched from the coordinator
    sshd.assert_idle()

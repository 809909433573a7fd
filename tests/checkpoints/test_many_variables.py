"""Its own cluster and file, since deleting so many variables would cost more than a new cluster."""

import numpy as np
from checkpoints.contents import load, one


def test_many_variables_take_few_steps_to_restore_and_save(tf_cluster_factory, tmp_path):
    values = {f"v/{n}": np.full([(), (2,), (0, 3)][n % 3], n, "fi"[n % 2]) for n in range(1500)}

    def round_trip(task):
        import tensorflow as tf

        from tfcluster.sync.rpc.link import ServerLink

        (tmp_path / "in").mkdir()
        (tmp_path / "in/tfcluster.json").write_text('{"format": 1}')
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / "in/variables"),
            tensor_names=[*values],
            shape_and_slices=[""] * len(values),
            tensors=[*values.values()],
        )
        steps, run = [], ServerLink.run
        ServerLink.run = lambda *arguments: steps.append(1) or run(*arguments)
        task.restore(tmp_path / "in")
        return load(task, task.save(tmp_path / "out")), len(steps)

    with tf_cluster_factory(ps=2, worker=1) as cluster:
        saved, steps = one(cluster, round_trip)
        assert one(cluster, lambda task: task.variable("v/1498").read().tolist()) == [1498] * 2
    np.testing.assert_equal(saved, values)
    assert steps < 250

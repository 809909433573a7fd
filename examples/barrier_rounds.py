"""Workers in lockstep around one parameter: tfcluster run configs/barrier_rounds.yaml

Between the two barriers of a round nobody writes, so all N workers copy exactly N x round.
"""

import tensorflow as tf

import tfcluster

task = tfcluster.current_task()
parameter = task.variable("parameter", 0)
local = tf.Variable(parameter.read())
barrier = task.barrier("rounds", via="server")

for number in range(5):
    barrier.wait()  # every increment of the last round is in
    local.assign(parameter.read())
    barrier.wait()  # everyone has a copy
    print(f"round {number}: local value {int(local)}")
    assert int(local) == task.world_size * number
    parameter.assign_add(1)  # at its own pace

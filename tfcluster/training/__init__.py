"""Ways to train one model on many workers, with a class for each. None of them knows Keras.

    data_parallel.py   every step is one process's, split by rows. `tfcluster.keras.fit` uses it.
    local_sgd.py       workers take steps of their own, and average the changes in lockstep
    async_sgd.py       workers add their changes on the ps whenever they have some

`replica.py` is the user's handle on the last two, and `session.py` takes a worker through one `fit`
with them. They keep the model in `shared_weights.py`, and each worker's progress in
`round_counters.py`. It may import `collectives`, `sync` and what lies below them.
"""

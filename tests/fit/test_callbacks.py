"""Callbacks write once and decide for all, and a failure reaches everyone."""

import time

import numpy as np
import pytest
from fit import digits
from fit.comparison import assert_as_one_process, fails, members, on_workers, outcome
from waiting import until

from tfcluster import BarrierBroken, GroupMismatch


def pulled_to_ten():
    """Training pulls its one weight from 0 to 10."""
    import keras

    dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input([1]), dense])
    model.compile(keras.optimizers.SGD(0.05), "mse")
    return model, np.ones([4, 1]), np.full([4, 1], 10.0)


@pytest.mark.parametrize("only_the_chief_validates", [False, True])
def test_the_chiefs_callbacks_decide_for_all(cluster, only_the_chief_validates):
    def script(run):
        from keras import callbacks

        model, x, y = pulled_to_ten()

        def warm_up(batch, logs):
            model.optimizer.learning_rate = float(model.optimizer.learning_rate) * 1.1

        deciders = [
            callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            callbacks.LambdaCallback(on_train_batch_begin=warm_up),
            callbacks.ReduceLROnPlateau(patience=1),
            callbacks.EarlyStopping(patience=3, restore_best_weights=True),
        ]
        held_out = None if run.rank and only_the_chief_validates else (x, 3 * x)
        given = [] if run.rank else deciders
        history = run.fit(model, x, y, 2, 50, validation_data=held_out, callbacks=given)
        return model, history

    (weight,), history = assert_as_one_process(cluster, 2, script)
    assert len(history["epoch"]) < 10
    assert weight.item() == pytest.approx(3, abs=1)


def test_a_plateau_is_that_of_all_the_workers_validation_data(cluster):
    def script(run):
        import keras
        import tensorflow as tf

        def own(index, count):
            return tf.data.Dataset.from_tensors((x, [3, 9][index] * x))

        model, x, y = pulled_to_ten()
        joined = np.r_[x, x], np.r_[3 * x, 9 * x]
        held_out = joined if run.task.job == "plain" else own
        given = [keras.callbacks.ReduceLROnPlateau(patience=2)]
        return model, run.fit(model, x, y, epochs=14, validation_data=held_out, callbacks=given)

    rates = assert_as_one_process(cluster, 2, script)[1]["learning_rate"]
    assert rates[-1] < rates[0]


def test_a_nan_in_another_workers_row_stops_all_at_that_step(cluster):
    def script(run):
        import keras

        x, model = digits.load()[0], digits.classifier(loss="mse")
        x[63] = np.nan
        given = [] if run.rank else [keras.callbacks.TerminateOnNaN()]
        run.fit(model, x, x[:, :10], epochs=3, shuffle=False, callbacks=given)
        return int(model.optimizer.iterations)

    assert assert_as_one_process(cluster, 2, script) == 2


def test_writers_write_once_and_a_callback_may_use_the_model_and_the_cluster(cluster, tmp_path):
    def script(run):
        from keras import callbacks

        (model, x, y), folder, seen = pulled_to_ten(), tmp_path / str(run.rank), []

        def use(epoch, logs):
            if run.rank == 0:
                logs["extra"] = model.predict(x, verbose=0).mean() + model.evaluate(x, y, verbose=0)
            seen.append(run.task.gather("loss", logs["loss"], among=members(2)))

        folder.mkdir()
        given = [
            callbacks.LambdaCallback(on_epoch_end=use),
            callbacks.ModelCheckpoint(folder / "{epoch}.keras"),
            callbacks.CSVLogger(folder / "log.csv"),
            callbacks.TensorBoard(str(folder / "board"), write_graph=False),
        ]
        return run.fit(model, x[:3], y[:3], 2, 2, verbose=2, callbacks=given), seen

    starts = [len(cluster[task].logs()) for task in members(2)]
    first, second = (each.result for each in on_workers(cluster, 2, script))
    assert first == second
    assert first[1] == [[loss, loss] for loss in first[0]["loss"]]
    assert len(first[0]["extra"]) == 2
    written = sorted(path.name for path in (tmp_path / "0").iterdir())
    assert written == ["1.keras", "2.keras", "board", "log.csv"]
    assert list((tmp_path / "1").iterdir()) == []
    until(lambda: "Epoch 2/2" in cluster["worker:0"].logs()[starts[0] :])
    assert "Epoch" not in cluster["worker:1"].logs()[starts[1] :]


@pytest.mark.parametrize("only_the_chief_has_it", [False, True])
def test_an_exception_reaches_the_others_and_the_next_fit_restores_the_backup(
    cluster, tmp_path, only_the_chief_has_it
):
    def script(run, fails_at=None):
        import keras

        def begin(epoch, logs):
            if (run.rank, epoch) == (1, fails_at):
                raise KeyError("bad page")

        model, x, y = pulled_to_ten()
        model.compile(keras.optimizers.SGD(0.05, momentum=0.5), "mse")
        given = [keras.callbacks.LambdaCallback(on_epoch_begin=begin)]
        if run.task.job != "plain" and not (run.rank and only_the_chief_has_it):
            given.append(keras.callbacks.BackupAndRestore(tmp_path / "backup"))
        history = run.fit(model, x, y, epochs=5, callbacks=given)
        return model, history.epoch[-2:], history.history["loss"][-2:]

    first, second = (each.result for each in on_workers(cluster, 2, fails(script), 3))
    assert (type(first), first.missing, type(second)) == (BarrierBroken, ["worker:1"], KeyError)
    assert "worker:1 raised KeyError: 'bad page'" in str(first)
    assert (tmp_path / "backup").exists()
    assert_as_one_process(cluster, 2, script)
    assert not (tmp_path / "backup").exists()


def test_a_step_that_fails_on_one_worker_is_applied_on_none(cluster):
    def script(run):
        import keras

        x, y = digits.load(64)
        y[63] = 11  # which is no class
        model = digits.classifier(optimizer=keras.optimizers.AdamW(weight_decay=0.5))
        try:
            run.fit(model, x, y, shuffle=False)
        except Exception as error:
            return type(error).__name__, str(error), model, int(model.optimizer.iterations)
        return None

    first, second = (each.result for each in on_workers(cluster, 2, script))
    assert (first[0], second[0]) == ("BarrierBroken", "InvalidArgumentError")
    assert "worker:1 raised InvalidArgumentError" in first[1]
    assert "label value of 11" in first[1]
    np.testing.assert_equal(first[2:], second[2:])
    assert first[3] == 1


def test_workers_that_make_other_calls_are_told(cluster):
    @fails
    def script(run):
        model, x, y = pulled_to_ten()
        (run.evaluate if run.rank else run.fit)(model, x, y)

    for each in on_workers(cluster, 2, script):
        assert isinstance(each.result, (ValueError, GroupMismatch))
        assert 'fit "model"' in str(each.result)
        assert 'evaluate "model"' in str(each.result)


def test_a_slow_callback_is_no_failure_and_a_death_is(tf_cluster_factory):
    def script(run, action):
        import keras

        model, x, y = pulled_to_ten()

        def shorten_the_timeout(epoch, logs):
            run.task.group(name="keras model")._timeout = 0.5 if epoch else 100
            if epoch == 1 and run.rank == 0:
                action()

        given = [keras.callbacks.LambdaCallback(on_epoch_end=shorten_the_timeout)]
        return run.fit(model, x, y, epochs=3, callbacks=given).epoch

    with tf_cluster_factory(worker={"replicas": 2, "server": False}) as cluster:
        slow = on_workers(cluster, 2, script, lambda: time.sleep(2))
        assert [each.result for each in slow] == [[0, 1, 2]] * 2
        cluster.run(lambda task: setattr(task.group(name="keras model"), "_timeout", 100))
        calls = cluster.submit(
            outcome, fails(script), members(2), lambda: print("stuck", flush=True) or time.sleep(99)
        )
        until(lambda: "stuck" in cluster["worker:0"].logs())
        cluster["worker:0"].kill()
        assert calls[1].result(60).result.missing == ["worker:0"]

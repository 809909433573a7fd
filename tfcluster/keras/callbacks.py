"""The one callback that Keras is given. It runs the user's, and makes them act on every worker.

One that writes runs on one worker. The others run wherever they were given. After a hook that any
worker has, all take the source's variables and logs, and all stop if one does.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tfcluster.keras import internals
from tfcluster.keras.runner import Runner
from tfcluster.keras.sync import Sync
from tfcluster.training.archive import is_plain
from tfcluster.training.data_parallel import Proposal

_WRITERS = (
    "BackupAndRestore",
    "CSVLogger",
    "ModelCheckpoint",
    "OrbaxCheckpoint",
    "ProgbarLogger",
    "RemoteMonitor",
    "TensorBoard",
)
_STOP_FLAGS = {"train": "stop_training", "test": "stop_evaluating", "predict": "stop_predicting"}
_HOOKS = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_")]


class CallbackCoordinator(keras.callbacks.Callback):  # type: ignore[misc]
    """The first of the `runners` is that of the method which was called."""

    def __init__(self, runners: Sequence[Runner], given: Any, verbose: Any) -> None:
        super().__init__()
        self._runners, self._verbose = runners, verbose
        self._runner, self._workers = runners[0], runners[0].workers
        listed = keras.tree.flatten(getattr(given, "callbacks", given)) if given else []
        if any(isinstance(each, Sync) for each in listed):
            raise ValueError(
                f"{self._workers.label} keeps the workers in step itself. Remove Sync."
            )
        if verbose != 0 and "ProgbarLogger" not in map(_writer_kind, listed):
            listed.append(keras.callbacks.ProgbarLogger())
        kinds = self._workers.gather(list(map(_writer_kind, listed)))
        taken = {kind for each in kinds[: self._workers.group.rank] for kind in each if kind}
        self.callbacks = [each for each in listed if _writer_kind(each) not in taken]
        # A callback that a worker has in some hook may decide something there.
        deciders = [each for each in self.callbacks if type(each).__name__ != "ProgbarLogger"]
        self._hooks = {
            hook for hooks in self._workers.gather(_hooks_of(deciders)) for hook in hooks
        }
        self._own_hooks = {"set_model", "set_params", *_hooks_of(self.callbacks)}
        for runner in runners:
            hooks = {f"on_{runner.kind}_batch_begin", f"on_{runner.kind}_batch_end"}
            runner.watches_scalars = bool(hooks & self._hooks)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._call("set_model", model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        lengths = dict(
            zip(self._workers.group.members, self._workers.gather(params["steps"]), strict=True)
        )
        if len(set(lengths.values())) > 1:
            counts = ", ".join(f"{task} has {steps}" for task, steps in lengths.items())
            raise ValueError(
                f"{self._workers.label}: the workers' data differ in their number of batches: "
                f"{counts}. {self._runner.batches.ADVICE}"
            )
        self._call("set_params", {**params, "verbose": self._verbose})

    def on_test_begin(self, logs: Any = None) -> None:
        self._run("test", "on_test_begin", logs)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._call("on_test_batch_begin", batch, logs)

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._end_batch("test", batch, logs)

    def on_test_end(self, logs: Any = None) -> None:
        self._run("test", "on_test_end", logs)

    def on_predict_begin(self, logs: Any = None) -> None:
        self._run("predict", "on_predict_begin", logs)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._call("on_predict_batch_begin", batch, logs)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        self._end_batch("predict", batch, logs)

    def on_predict_end(self, logs: Any = None) -> None:
        self._run("predict", "on_predict_end", logs)

    def _run(self, kind: str, hook: str, *args: Any) -> None:
        """For a hook around a whole pass over the data. The last argument is the logs."""
        self._call(hook, *args)
        if hook in self._hooks and self._runner_of(kind):
            self._share_outcome(kind, args[-1])

    def _end_batch(self, kind: str, batch: int, logs: Any) -> None:
        self._call(f"on_{kind}_batch_end", batch, logs)
        if (runner := self._runner_of(kind)) and runner.watches_scalars:
            stops = bool(getattr(self.model, _STOP_FLAGS[kind], False))
            if any(each.stops for each in self._workers.agree(Proposal(stops=stops))):
                setattr(self.model, _STOP_FLAGS[kind], True)

    def _share_outcome(self, kind: str, logs: dict[str, Any] | None) -> None:
        model, flag = self.model, _STOP_FLAGS[kind]
        plain = {key: value for key, value in (logs or {}).items() if is_plain(value)}
        own = bool(getattr(model, flag, False)), internals.restored_epoch(model), plain
        outcomes = self._workers.gather(own)
        setattr(model, flag, any(stops for stops, *_ in outcomes))
        _, epoch, source_logs = outcomes[0]
        internals.set_restored_epoch(model, epoch)
        if logs is not None and not self._workers.is_source:
            for key in plain.keys() - source_logs.keys():
                del logs[key]
            logs.update(source_logs)
        self._runner.copy_state()

    def _call(self, hook: str, *args: Any) -> None:
        if hook in self._own_hooks:
            with self._apart():
                for callback in self.callbacks:
                    getattr(callback, hook)(*args)

    @contextlib.contextmanager
    def _apart(self) -> Iterator[None]:
        """What a callback does with the model is this worker's alone, and may take long."""
        for runner in self._runners:
            runner.is_bypassed = True
        try:
            with self._workers.group.busy():
                yield
        finally:
            for runner in self._runners:
                runner.is_bypassed = False
                runner.stay_installed()

    def _runner_of(self, kind: str) -> Runner | None:
        """None for a validation that only some of the workers have."""
        return next((runner for runner in self._runners if runner.kind == kind), None)


def _writer_kind(callback: Any) -> str | None:
    stock = [each for each in type(callback).__mro__ if each.__module__.startswith("keras.")]
    return next((each.__name__ for each in stock if each.__name__ in _WRITERS), None)


def _hooks_of(callbacks: Sequence[Any]) -> list[str]:
    found = [hook for hook in _HOOKS if any(_has_hook(each, hook) for each in callbacks)]
    return found + [hook.replace("on_batch", "on_train_batch") for hook in found]


def _has_hook(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    return getattr(method, "__func__", None) is not getattr(keras.callbacks.Callback, hook)

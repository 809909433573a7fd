"""One worker's copy of a shared model. TensorFlow is imported when one is made."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tfcluster.errors import TFClusterError
from tfcluster.names import INTERNAL, list_tasks
from tfcluster.sync.operations.call_threads import key_of
from tfcluster.sync.values.arrays import Array
from tfcluster.tracing import spans
from tfcluster.training.group import Clocks, Rounds, Site
from tfcluster.training.settings import check_mode

_LEAVING = ("leave", "leave with changes")


class Replica:
    """What `task.share` returns. Use it from one thread."""

    def __init__(
        self,
        site: Site,
        variables: Iterable[Any],
        name: str,
        mode: str,
        staleness: int | None,
        members: list[str],
        overwrite: bool,
    ) -> None:
        from tfcluster.training.gradients import Gradients
        from tfcluster.training.packing import Packing

        check_mode(mode, staleness)
        self.name, self.mode, self.staleness = name, mode, staleness
        self._site, self._members = site, members
        self._packing = packing = Packing(variables)
        self._is_member = site.task in members
        self._left = False
        prefix = f"{INTERNAL}{name}/{key_of(*members):x}"
        if self._is_member:
            first, theirs = self._agreed(f"{prefix}/model", [site.task, packing.describe()])
            self._require_same(f"that on {first}", packing.differences(theirs))
        # Unlike the above, this is in checkpoints. It has no names, which Keras numbers anew.
        kinds = self._agreed(f"{name}/layout", [kind for _, kind in packing.describe()])
        saved = [[f"number {number}", kind] for number, kind in enumerate(kinds)]
        self._require_same("the weights on the ps or in the checkpoint", packing.differences(saved))
        self._weights = site.variable(name, packing.pack if self._is_member else None)
        if self._is_member:
            self._clocks = Clocks(site, f"{prefix}/clocks", members, name)
            first, theirs = self._agreed(f"{prefix}/{self._clocks.session}", [site.task, mode])
            if theirs != mode:
                self._require_same(
                    f"that on {first}", [f'its mode is "{mode}", and not "{theirs}"']
                )
            self._rounds = Rounds(site, f"{name} round", members)
            self._gradients = Gradients(site, f"{prefix}/gradients")
            if overwrite:
                self._rounds.wait()  # everyone has pulled the last of the old weights
                if site.task == members[0]:
                    self._weights.assign(packing.pack())
                self._rounds.wait()
        self._base: Array | None = None
        self.pull()

    def __repr__(self) -> str:
        return f'<Replica of "{self.name}", {self.mode}, among {list_tasks(self._members)}>'

    def pull(self) -> None:
        """Sets the variables to the shared weights. Changes that were not pushed are dropped."""
        self._base = None  # first, so that its shared memory can take the new value
        self._load(self._weights.read())

    def sync(self) -> None:
        """Pushes what has changed here since the last pull, then pulls.

        In sync mode it waits for the others and averages, and raises BarrierBroken if one dies.
        """
        self._require_membership("sync")
        with spans.span("sync", self.name):
            if self.mode == "async" and self.staleness is None:  # so nothing is awaited in between
                change = self._change(1, 1 / len(self._members))
                self._load(self._weights.add_and_read(change, donate=True))
                self._clocks.tick()
                return
            if self.mode == "sync":
                self._average(self._begin("sync"))
            else:
                self._push(1, 1 / len(self._members))
            self._clocks.tick()
            if self.staleness is not None:
                self._clocks.await_slowest(self.staleness)
            self.pull()

    def mean(self, gradients: Sequence[Any]) -> list[Any]:
        """Returns the mean of every worker's gradients. It also works inside a tf.function."""
        import tensorflow as tf

        from tfcluster.training import gradients as grads

        self._require_membership("mean")
        if self.mode != "sync":
            raise ValueError('mean() waits for every worker, so it needs mode="sync".')
        tensors = [grads.dense(gradient) for gradient in gradients]
        given = [tensor for tensor in tensors if tensor is not None]

        def exchange(*values: Any) -> list[Any]:
            each = iter(values)
            kinds = grads.signature([None if t is None else next(each) for t in tensors])
            with spans.span("mean", self.name):
                return self._exchange(values, kinds)

        if tf.executing_eagerly():
            found = exchange(*given)
        else:
            found = tf.py_function(exchange, given, [tensor.dtype for tensor in given])
        means = iter(found)
        return [None if t is None else tf.ensure_shape(next(means), t.shape) for t in tensors]

    def leave(self, wait: bool = False, *, averaged: bool = False) -> None:
        """Pushes the last changes and leaves the group, which goes on without this worker.

        With `wait` it returns once all have left, with the final weights in the variables.
        `averaged` is for last changes that are no training, and would be wrong if added up.
        """
        if self._is_member and not self._left:
            if self.mode == "sync":
                changed = not np.array_equal(self._packing.pack(), self._held_base())
                self._leave_round(self._begin(_LEAVING[changed]))
            else:
                share = 1 / len(self._members)
                self._push(share if averaged else 1, share)
            self._left, self._base = True, None
            self._clocks.leave()
        if wait and self._is_member:
            self._clocks.await_everyone()
            self.pull()

    def _agreed(self, key: str, ours: object) -> Any:
        """What the first member to come here had."""

        def text() -> Array:
            return np.frombuffer(json.dumps(ours).encode(), np.uint8)

        variable = self._site.variable(key, text if self._is_member else None)
        return json.loads(variable.read().tobytes())

    def _require_same(self, other: str, problems: Iterable[str]) -> None:
        for problem in problems:
            raise ValueError(
                f'The model "{self.name}" on {self._site.task} differs from {other}: {problem}. '
                "Make them agree, or give each model its own name."
            )

    def _begin(self, intent: str) -> dict[str, str]:
        intents = self._rounds.begin(intent)
        staying = {t: i.partition(" ")[0] for t, i in intents.items() if i not in _LEAVING}
        if len(set(staying.values())) > 1:
            calls = ", ".join(f"{task} called {call}()" for task, call in staying.items())
            raise TFClusterError(f'The workers of "{self.name}" are out of step: {calls}.')
        return intents

    def _average(self, intents: dict[str, str]) -> None:
        givers = [task for task, intent in intents.items() if intent != "leave"]
        if self._site.task in givers:
            self._push(1 / len(givers), 1 / len(givers))
        self._rounds.wait()
        self._rounds.drop([task for task, intent in intents.items() if intent in _LEAVING])

    def _exchange(self, tensors: Sequence[Any], kinds: list[str]) -> list[Any]:
        from tfcluster.training import gradients as grads

        intents = self._begin(f"mean {grads.digest(kinds)}")
        givers = [task for task, intent in intents.items() if intent not in _LEAVING]
        # Those who leave take no further part, and the rest agree on that from here on.
        self._rounds.drop([task for task in intents if task not in givers])
        if len({intents[task] for task in givers}) > 1:
            raise grads.mismatch(self._rounds.begin(kinds))
        means = self._gradients.mean(tensors, self._rounds, givers)
        self._clocks.tick()
        return means

    def _leave_round(self, intents: dict[str, str]) -> None:
        # Where the others exchange gradients, they have all that this worker has learnt.
        if not any(intent.startswith("mean") for intent in intents.values()):
            self._average(intents)

    def _push(self, weights: float, statistics: float) -> None:
        self._weights.donate_add(self._change(weights, statistics))

    def _change(self, weights: float, statistics: float) -> Array:
        base, self._base = self._held_base(), None
        return self._packing.change_since(base, weights, statistics)

    def _load(self, weights: Array) -> None:
        self._packing.load(weights)
        self._base = weights

    def _held_base(self) -> Array:
        if self._base is None:
            raise TFClusterError(
                f'The last sync() of "{self.name}" on {self._site.task} did not finish, so its '
                "changes may have been pushed already. Call pull() before going on."
            )
        return self._base

    def _require_membership(self, method: str) -> None:
        if not self._is_member or self._left:
            raise TFClusterError(
                f'{self._site.task} cannot call {method}() on "{self.name}": it '
                f"{'has left' if self._left else 'is not in'} the group. It can still pull()."
            )

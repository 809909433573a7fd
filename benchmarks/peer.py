"""Runs the scripts in peers/."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

# Ray probes outside addresses as it starts, so the peers get a network with nothing but loopback.
# The namespace of pids ends whatever they leave running.
_ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]


class Peers:
    def __init__(self, python: str) -> None:
        self._python = python
        self.tf_keras = Path(python).absolute().parent.parent / "tf-keras"
        """The folder with that package, which runs on our own TensorFlow."""

    def run(self, script: str, *args: object) -> dict[str, float]:
        """Each script prints one JSON object, last."""
        command = [self._python, str(Path(__file__).with_name("peers") / script), *map(str, args)]
        with tempfile.TemporaryDirectory() as scratch:
            done = subprocess.run(
                [*_ISOLATED, "sh", "-c", 'ip link set lo up && "$@"', "sh", *command],
                env={**os.environ, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": scratch},
                capture_output=True,
                text=True,
                timeout=600,
            )
        if done.returncode:
            raise SystemExit(f"{script} failed:\n{done.stderr[-3000:]}")
        return dict(json.loads(done.stdout.splitlines()[-1]))

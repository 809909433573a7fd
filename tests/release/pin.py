"""Records what a release stores and offers, in a folder that is named for its version.

Copy the last release's `specs/` to the new folder, and add the new keys to them. Then, in `tests/`
and with the interpreter that has the release installed:

    python -m release.pin

The tests here hold today's code to every such folder. Once committed, a folder is never changed.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from release import interface, samples

import tfcluster
from tfcluster import bench


def pin(folder, scratch):
    if missing := samples.unused_keys(folder):
        sys.exit(f"No spec in {folder}/specs uses {', '.join(missing)}. Add them to one.")
    write(folder / "specs.json", samples.resolved_specs(folder))
    for status in samples.RUNS:
        write(folder / f"summary-{status}.json", samples.summary(status, scratch))
    write(folder / "doctor.json", samples.doctor())
    write(folder / "commands.json", interface.commands())
    write(folder / "pytest.json", interface.pytest_plugin())
    with tfcluster.launch(**samples.CLUSTER) as cluster:
        write(folder / "status.json", samples.status(cluster))
        (values,) = cluster.run(samples.save_checkpoint, folder / "checkpoint")
        write(folder / "checkpoint.json", values)
        write(folder / "names.json", interface.names(cluster))
    result = bench.ps(workers=1, ps=1, size="1KB", seconds=0.05, repeats=3, warmup=0)
    result.hardware.update(cpu="A processor", system="Linux")  # nothing of this machine
    bench.save(result, folder / "benchmark.json")


def write(path, data):
    path.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    release = Path(__file__).parent / tfcluster.__version__
    shutil.rmtree(release / "checkpoint", ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        pin(release, Path(scratch))

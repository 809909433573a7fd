"""Makes one of each thing that tfcluster stores or prints, without this machine's paths or names.

The same functions run on a release to pin it, and on today's code to compare.
"""

import hashlib
import json
import subprocess
import sys

import numpy as np
import yaml

from tfcluster.spec import json_schema, load_spec, place_tasks

FOLDER = "<folder>"
CLUSTER = {"ps": 2, "worker": 1}
RUNS = {
    "succeeded": "[ $TFCLUSTER_TASK = ps:0 ] && exec sleep 1000; [ $TFCLUSTER_ATTEMPT = 1 ]",
    "failed": "[ $TFCLUSTER_TASK = ps:0 ] && exec sleep 1000; kill -KILL $$",
}
_DTYPES = ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_ODD_NAMES = [
    "layer/kernel:0",
    "two words",
    "größe 重み",
    "../up",
    'a"b\\c',
    "[*?]",
    "{}",
    "n" * 512,
]


def resolved_specs(release):
    found = {}
    for path in _spec_files(release):
        spec = load_spec(path)
        found[path.name] = {"resolved": spec.to_data(), "placement": place_tasks(spec)}
    return replaced(found, str(release.resolve()), FOLDER)


def unused_keys(release):
    """The keys in the installed tfcluster's schema that no spec of the folder has."""
    schema = json_schema()

    def paths(node, prefix):
        if "$ref" in node:
            yield from paths(schema["$defs"][node["$ref"].rpartition("/")[2]], prefix)
        for option in [*node.get("anyOf", ()), *node.get("allOf", ())]:
            yield from paths(option, prefix)
        if prefix == ("jobs",) and "additionalProperties" in node:
            yield from paths(node["additionalProperties"], ("jobs", "*"))
        for name, child in node.get("properties", {}).items():
            yield (*prefix, name)
            yield from paths(child, (*prefix, name))

    def has(data, path):
        if not path or not isinstance(data, dict):
            return not path
        return any(has(data[name], path[1:]) for name in data if path[0] in ("*", name))

    specs = [next(yaml.safe_load_all(path.read_bytes())) for path in _spec_files(release)]
    return [".".join(path) for path in paths(schema, ()) if not any(has(s, path) for s in specs)]


def _spec_files(release):
    return sorted(path for path in (release / "specs").iterdir() if path.suffix)


def summary(status, scratch):
    job = {"command": ["sh", "-c", RUNS[status]]}
    spec = {"jobs": {"ps": job, "worker": {**job, "restarts": 1}}, "timeouts": {"linger": 0}}
    (scratch / "pinned.json").write_text(json.dumps(spec))
    _tfcluster("run", scratch / "pinned.json", "--run-dir", scratch / status)
    return json.loads((scratch / status / "summary.json").read_text())


def status(cluster):
    # The name has a number at its end if another cluster is running.
    return json.loads(_tfcluster("status", cluster.name, "--json")) | {"name": "cluster"}


def doctor():
    """The findings' keys are the same whether or not the trial cluster has time to start."""
    report = json.loads(_tfcluster("doctor", "--json", "--timeout", "1"))
    for finding in report["findings"]:
        finding.update({key: "" for key in finding if key != "check"})
    return report


def _tfcluster(*args):
    argv = [sys.executable, "-m", "tfcluster", *args]
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, timeout=200).stdout


def save_checkpoint(task, folder):
    """Saves twice, so that the folder has an older checkpoint too. Returns the latest values."""
    import tensorflow as tf

    task.variable("step", 1)
    task.save(folder)
    task.variable("step").assign(2**40 + 1)
    values = {name: np.float32(number) for number, name in enumerate(_ODD_NAMES)}
    for name in _DTYPES:
        dtype = np.dtype(tf.as_dtype(name).as_numpy_dtype)
        if dtype.kind in "iu":
            values[name] = np.array([np.iinfo(dtype).min, 1, np.iinfo(dtype).max], dtype)
        else:
            values[name] = np.array(
                [[0, -1.5], [np.inf, 2 + 3j if dtype.kind == "c" else 2]], dtype
            )
    values["empty"] = np.zeros((0, 3), "float32")
    # Just over the size from which a variable lies on both ps tasks.
    values["split"] = (np.arange(260 * 128, dtype="float32") % 251).reshape(260, 128)
    for name, value in values.items():
        task.variable(name, value)
    task.share(model(np.arange(6))).leave()
    task.save(folder)
    return read_variables(task, ["step", *values, "model", "model/layout"])


def model(numbers):
    import tensorflow as tf

    numbers = np.asarray(numbers, "float32")
    return [tf.Variable(numbers[:4].reshape(2, 2)), tf.Variable(numbers[4:], trainable=False)]


def read_variables(task, names):
    found = {}
    for name in names:
        value = np.asarray(task.variable(name).read())
        found[name] = {
            "kind": f"{value.dtype.name} {value.shape}",
            "starts": " ".join(str(each) for each in value.ravel()[:6].tolist()),
            "sha256": hashlib.sha256(value.tobytes()).hexdigest(),
        }
    return found


def replaced(data, old, new):
    old, new = (json.dumps(text)[1:-1] for text in (old, new))
    return json.loads(json.dumps(data).replace(f'"{old}', f'"{new}'))

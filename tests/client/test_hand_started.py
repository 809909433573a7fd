"""Tasks that have nothing but TF_CONFIG."""

import socket

import pytest

import tfcluster
from tfcluster.task.identity import read_tf_config

# The launcher only reserves the ports and spares each task an import. The task forgets it first.
WORK = """
    for name in [name for name in os.environ if name.startswith(("TFCLUSTER_", "grpc_"))]:
        del os.environ[name]
    os.environ["TF_CONFIG"] = os.environ["TF_CONFIG"].replace("127.0.0.1", "localhost")
    os.environ.update(http_proxy=sys.argv[1], no_proxy="")
    import tfcluster
    task = tfcluster.current_task()
    if task.job == "ps":
        import tensorflow as tf
        tf.distribute.Server(task.cluster_spec, "ps", 0).join()
    total = task.variable("total", 0)
    with task.lock("total"):
        total.assign(total.read() + task.rank + 1)
    task.barrier("added").wait()
    print("result", task.is_chief, task.gather("totals", int(total.read())))
"""


@pytest.fixture
def dead_proxy():
    """The URL of a port that refuses every connection."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{sock.getsockname()[1]}"


@pytest.mark.parametrize("jobs", [{"ps": 1, "worker": 2}, {"worker": 2}], ids=["ps", "no ps"])
def test_shared_state_needs_only_tf_config(tf_cluster_factory, script, tmp_path, dead_proxy, jobs):
    job = {"command": f"{script(WORK)} {dead_proxy}", "preload": True}
    jobs = {name: {**job, "replicas": count} for name, count in jobs.items()}
    with tf_cluster_factory(**jobs, workdir=tmp_path) as cluster:
        cluster.wait(120)
    assert "result True [3, 3]" in cluster["worker:0"].logs()
    assert "result False [3, 3]" in cluster["worker:1"].logs()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "TF_CONFIG is not set"),
        ("{'cluster': 1}", "TF_CONFIG is wrong"),
        ("[]", 'no "cluster"'),
        ('{"cluster": {}}', 'no "task"'),
        ('{"cluster": {"ps": "a:1"}, "task": {}}', '"ps" is not a list'),
        ('{"cluster": {"ps": ["a:1"]}, "task": {"type": "ps", "index": -1}}', '"index" from 0'),
        ('{"cluster": {"ps": ["a:1"]}, "task": {"type": "ps", "index": 1}}', "has no ps:1"),
    ],
)
def test_a_wrong_tf_config_is_explained(text, message):
    with pytest.raises(tfcluster.SpecError, match=message):
        read_tf_config(text)


def test_an_evaluator_need_not_be_listed_and_an_index_may_be_text():
    identity = read_tf_config('{"cluster": {}, "task": {"type": "evaluator", "index": "0"}}')
    assert (identity.job, identity.index) == ("evaluator", 0)

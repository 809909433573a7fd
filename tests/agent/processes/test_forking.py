import json
import os
import sys

import psutil
import pytest
from waiting import until

import tfcluster

DESCRIBE = """
    import atexit, threading
    print(json.dumps({
        "argv": sys.argv, "name": __name__, "path": sys.path[0], "cwd": os.getcwd(),
        "file": globals().get("__file__"), "main": sys.modules["__main__"].__dict__ is globals(),
        "pythonpath": os.environ.get("PYTHONPATH"), "stdin": sys.stdin.read(),
        "term": repr(signal.getsignal(signal.SIGTERM)), "leader": os.getsid(0) == os.getpid(),
    }))
    print("tensorflow" in sys.modules)
    atexit.register(print, "exit handler")
    threading.Timer(0.05, print, ["thread"]).start()
"""


@pytest.mark.parametrize("form", ["script", "module", "code"])
def test_a_preloaded_command_sees_what_a_fresh_one_does(tf_cluster_factory, script, tmp_path, form):
    script(DESCRIBE)
    code = (tmp_path / "script.py").read_text()
    words = {"script": ["script.py"], "module": ["-m", "script"], "code": ["-c", code]}[form]
    job = {"command": ["python", "-u", *words, "a b", "-x"]}
    with tf_cluster_factory(
        fresh=job, forked={**job, "preload": True}, workdir=tmp_path
    ) as cluster:
        cluster.wait()
    fresh, forked = (task.logs().splitlines()[-4:] for task in cluster)
    assert json.loads(forked[0]) == json.loads(fresh[0])
    assert fresh[1:] == ["False", "thread", "exit handler"]
    assert forked[1:] == ["True", "thread", "exit handler"]


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["-c", "import sys; sys.exit(7)"], 7, "exited with code 7"),
        (["-c", "1 / 0"], 1, 'last):\n      File "<string>", line 1, in <module>\n'),
        (["-c", "def"], 1, "SyntaxError"),
        (["missing.py"], 2, "can't open file"),
        (["-m", "missing"], 1, "No module named missing"),
    ],
)
def test_a_preloaded_command_fails_as_python_does(tf_cluster_factory, words, code, text):
    with tf_cluster_factory(worker={"command": ["python", *words], "preload": True}) as cluster:
        with pytest.raises(tfcluster.TaskFailed) as caught:
            cluster.wait()
        assert (caught.value.task, caught.value.exit_code) == ("worker:0", code)
        assert text in str(caught.value)


def test_a_job_whose_imports_need_other_variables_has_its_own_fork_server_and_dies_with_it(
    tf_cluster_factory, tmp_path
):
    def settings(task):
        return sys.flags.no_user_site, os.environ.get("BATCH")

    (tmp_path / "tensorflow.py").touch()
    variables = {
        "worker": {},
        "late": {"BATCH": 64},
        "early": {"TF_CPP_MIN_LOG_LEVEL": 3, "PYTHONNOUSERSITE": 1},
    }
    jobs = {name: {"server": False, "env": env} for name, env in variables.items()}
    with tf_cluster_factory(**jobs, env={"PYTHONPATH": str(tmp_path)}) as cluster:
        assert cluster.run(settings, on=list(jobs)) == [(0, None), (0, "64"), (1, None)]
        worker, late, early = (psutil.Process(task.pid).parent() for task in cluster)
        assert worker == late != early
        assert early.environ()["TF_CPP_MIN_LOG_LEVEL"] == "3"

        early.kill()
        until(lambda: cluster.closed)
        with pytest.raises(tfcluster.TaskFailed, match="died with its fork server"):
            cluster.run(settings)

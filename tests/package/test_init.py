import re
import sys

import pytest
from cli.in_process import output_of
from programs import TFCLUSTER

from tfcluster.spec import load_spec


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_starter_trains_as_it_is_and_as_under_plain_python(
    tf_cluster_factory, program, tmp_path
):
    screen = output_of("init", "my project")
    assert screen.endswith("  tfcluster run 'my project/cluster.yaml'\n")
    with tf_cluster_factory(tmp_path / "my project/cluster.yaml") as cluster:
        cluster.wait(200)
    alone = program(sys.executable, "my project/train.py").finish(seconds=200).screen
    found = [re.findall(r"loss: (\S+)", text) for text in (cluster["worker:0"].logs(), alone)]
    assert len(found[0]) == 5
    assert list(map(float, found[0])) == pytest.approx(list(map(float, found[1])), abs=2e-3)
    assert float(re.search(r"held-out accuracy: (\S+)", cluster["worker:0"].logs())[1]) > 0.9


def test_the_settings_in_its_comments_are_valid(tmp_path):
    output_of("init")
    path = tmp_path / "cluster.yaml"
    path.write_text(re.sub(r"# (?=[a-z]+: )", "", path.read_text()))
    spec = load_spec(path)
    assert (spec.jobs["worker"].gpus, spec.restarts, spec.checkpoint.every) == (1, 2, 60)


@pytest.mark.parametrize("name", ["cluster.yaml", "train.py"])
def test_nothing_is_overwritten_or_written_through_a_link(tmp_path, name):
    mine = tmp_path / "project" / name
    mine.parent.mkdir()
    mine.write_text("mine") if name == "train.py" else mine.symlink_to("missing")
    assert f"overwrite project/{name}" in output_of("init", "project", code=2)
    assert list(mine.parent.iterdir()) == [mine]
    assert mine.is_symlink() or mine.read_text() == "mine"


def test_a_write_that_fails_half_way_leaves_no_file(program, tmp_path):
    limited = ["prlimit", "--fsize=800", *TFCLUSTER]
    run = program(*limited, "init", "project", env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert "File too large" in run.finish(1).screen
    assert list((tmp_path / "project").iterdir()) == []

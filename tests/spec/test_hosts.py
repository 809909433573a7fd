"""Hostfiles, and which task runs on which host."""

from pathlib import Path

import pytest

from tfcluster.errors import SpecError
from tfcluster.spec import by_host, place_tasks, spec_from_dict


@pytest.fixture
def place(load):
    """The hosts of the tasks in order, as one string. `file` is saved as the hostfile "nodes"."""

    def place(jobs, hosts="nodes", file=None, backend="ssh"):
        if file is not None:
            Path("nodes").write_bytes(file if isinstance(file, bytes) else file.encode())
        spec = load(f"backend: {backend}\nhosts: {hosts}\njobs: {jobs}")
        return " ".join(place_tasks(spec).values())

    return place


@pytest.mark.parametrize(
    ("file", "hosts"),
    [
        ("a\nb\n", "a b a b"),
        ("a slots=3\nb slots=2", "a a a b"),
        ("a\na\nb", "a a b a"),
        ("a slots=1\nb\nc", "a b c b"),
        ("a slots=0\nb slots=4", "b b b b"),
        ("a slots=1\nb slots=2\na slots=1", "a b b a"),
        ("a:2\nme@b:2", "a a me@b me@b"),
        ("a slots=4 max_slots=1\nb max-slots=3", "a b b b"),
        ("a count=2\nb cpu=2", "a a b b"),
        ("# rack 1\n\n  a\tSLOTS = 2  # big\r\nb\r\n", "a a b b"),
        ("fe80::1%eth0 slots=2\n192.0.2.1", "fe80::1%eth0 fe80::1%eth0 192.0.2.1 192.0.2.1"),
        ("a\r\nb\r\n".encode("utf-16"), "a b a b"),
        ("\ufeffa\nb", "a b a b"),
    ],
)
def test_a_hostfile_is_filled_in_order(place, file, hosts):
    assert place("{ps: 1, worker: 3}", file=file) == hosts


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("b c", "has 'c' after the host"),
        ("b,c", "cannot name a host"),
        ("b slot=2", "has 'slot=2' after the host"),
        ("b slots=", "Slots are a whole number"),
        ("b slots=-1", "Slots are a whole number"),
        ("b slots=4097", "up to 4,096"),
        ("b:2 slots=2", "gives its slots twice"),
        ("slots=2", "cannot name a host"),
        ("-oOption", "cannot name a host"),
        ("b$(id)", "cannot name a host"),
        ("node[1-4]", "cannot name a host"),
    ],
)
def test_a_wrong_line_is_named(place, line, problem):
    with pytest.raises(SpecError, match=f"nodes:3: This line .*{problem}"):
        place("{worker: 1}", file=f"a\n\n{line}\n")


def test_a_hostfile_that_does_not_do_is_explained(place):
    with pytest.raises(SpecError, match=r"no such hostfile.* write it as a list: \[nodes\]"):
        place("{worker: 1}")
    with pytest.raises(SpecError, match="names no host"):
        place("{worker: 1}", file="# none yet\n")
    with pytest.raises(SpecError, match=r"3 tasks for 2 slots, which leaves out worker:1\."):
        place("{ps: 1, worker: 2}", file="a slots=2")


@pytest.mark.parametrize(
    ("items", "hosts"),
    [
        ("a:3, b:2", "a a a b"),
        ("a:1, b, c", "a b c b"),
        ("a:0, me@b:2, 192.0.2.1:2", "me@b me@b 192.0.2.1 192.0.2.1"),
        ("'fd00::2', 'me@fd00::1:2'", "fd00::2 me@fd00::1:2 fd00::2 me@fd00::1:2"),
        ("'fd00::2 slots=3', '::1'", "fd00::2 fd00::2 fd00::2 ::1"),
    ],
)
def test_a_list_gives_slots_as_a_hostfile_does(place, items, hosts):
    lines = items.replace(", ", "\n").replace("'", "")
    assert place("{ps: 1, worker: 3}", f"[{items}]") == hosts
    assert place("{ps: 1, worker: 3}", file=lines) == hosts
    assert place(f"{{worker: {{replicas: 4, hosts: [{items}]}}}}", "null") == hosts


def test_a_list_with_too_few_slots_is_explained(place):
    with pytest.raises(SpecError, match=r"hosts: \[a:1, b:1\]: There are 3 tasks for 2 slots"):
        place("{worker: 3}", "[a:1, b:1]")


@pytest.mark.parametrize(("slots", "notices"), [(8, 0), (22, 1), (2222, 1)])
def test_slots_that_look_like_a_port_get_a_notice(load, slots, notices):
    spec = load(f"backend: ssh\njobs: {{ps: 1}}\nhosts: [a:{slots}, b:{slots}]")
    assert ["not a port" in notice for notice in spec.notices] == [True] * notices
    assert spec_from_dict(spec.to_data()) == spec


def test_jobs_with_the_same_hosts_share_one_round_robin_and_others_start_afresh(place):
    assert place("{ps: 1, worker: 3}", "[a, b]") == "a b a b"
    assert place("{ps: {hosts: [c]}, worker: 3}", "[a, b]") == "c a b a"
    assert place("{ps: {hosts: nodes}, worker: 2}", "[a]", file="c") == "c a a"


def test_a_job_needs_hosts_of_its_own_or_the_clusters(place):
    jobs = "{ps: {hosts: [n2]}, worker: 2}"
    with pytest.raises(SpecError, match="has no host for worker"):
        place(jobs, "null")


def test_a_local_run_reads_no_hostfile(place):
    assert place("{worker: 2}", backend="local") == "localhost localhost"


def test_a_port_may_be_used_once_on_each_host(place):
    jobs = "{ps: {ports: 7000}, worker: {ports: 7000}}"
    assert place(jobs, "[a, b]") == "a b"
    with pytest.raises(SpecError, match="ps:0 and worker:0 are both on a with port 7000"):
        place(jobs, "[a]")


@pytest.mark.parametrize(
    ("hosts", "problem"),
    [
        ("[]", "empty list"),
        ("[a b]", "has 'b' after the host"),
        ("[' ']", "cannot name a host"),
        ("['-oOption:2']", "cannot name a host"),
        ("[a:2 slots=2]", "gives its slots twice"),
        ("[a:22222]", "the host's slots, up to 4,096, and not a port"),
    ],
)
def test_a_wrong_list_is_refused_when_the_spec_is_read(refusal, hosts, problem):
    assert problem in refusal(f"jobs: {{ps: 1}}\nhosts: {hosts}")


def test_tasks_are_grouped_by_host_in_order():
    placed = {"ps:0": "b", "worker:0": "a", "worker:1": "b"}
    assert list(by_host(placed).items()) == [("b", ["ps:0", "worker:1"]), ("a", ["worker:0"])]

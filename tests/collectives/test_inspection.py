"""A wait in a group shows wherever one at a barrier does."""

import json
import re

from programs import TFCLUSTER
from tracing.traces import named, read_trace
from waiting import until

LATE = """
    import tfcluster
    task = tfcluster.current_task()
    group = task.group(name="model")
    group.broadcast(1)
    print("connected")
    while me == "worker:2" and not os.path.exists("go"):
        time.sleep(0.01)
    group.all_reduce(1, timeout=float(sys.argv[1]) if me == "worker:0" else None)
"""


def test_status_and_the_timeline_show_a_wait(run_spec, script, program, tmp_path):
    job = {"replicas": 3, "command": f"{script(LATE)} 60"}
    run = run_spec({"worker": job}, "--trace", "t.json", name=f"groups-{tmp_path.stat().st_ino}")
    run.expect("connected", 3)

    def waits():
        status = program(*TFCLUSTER, "status", f"groups-{tmp_path.stat().st_ino}", "--json")
        return json.loads(status.finish().screen)["tasks"]["worker:0"]["waiting_for"]

    (wait,) = until(waits)
    assert re.fullmatch(r"group model, \d+ s, missing worker:2", wait)
    (tmp_path / "go").touch()
    run.finish()
    trace = read_trace(tmp_path / "t.json")
    assert len(named(trace, "all_reduce model")) == len(named(trace, "broadcast model")) == 3


def test_a_timeout_is_blamed_on_the_absent_member(run_spec, script):
    run = run_spec({"worker": {"replicas": 3, "command": f"{script(LATE)} 0.5"}}).finish(1)
    assert run.summary["cause"] == "worker:2", run.screen

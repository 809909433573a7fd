"""Checks the log of one queue. A line has a process, an event, and perhaps an item.

An item is its producer and a rising number. The queues differ in what may disturb the order:

    inbox       one consumer, whose gets are interrupted
    shared      all workers consume, and their gets only time out
    contested   all consume and are interrupted, so an item that is put back can be overtaken
"""

from collections import Counter


def delivery_faults(name, log):
    lines = [[*line.split(), ""][:3] for line in log.splitlines()]
    got = [(process, item) for process, event, item in lines if event == "got"]
    puts = {item: event for _, event, item in lines if event.startswith("put-")}

    for item, times in Counter(item for _, item in got).items():
        if times > 1:
            yield f"{item} was delivered {times} times"
        if puts.get(item) == "put-timed-out":
            yield f"{item} was delivered, though its put had timed out"

    latest = {}
    for process, item in got if "contested" not in name else ():
        producer, number = _split(item)
        stream = producer, process if "shared" in name else None
        if number < latest.get(stream, -1):
            yield f"{item} was delivered after number {latest[stream]}"
        latest[stream] = number

    missing = {item for item in puts if puts[item] == "put-done"} - {item for _, item in got}
    if not any(event == "drained" for _, event, _ in lines):
        # The run was cut short, so only an item that a later one has passed is known to be lost.
        missing = {
            item for item in missing if _split(item)[1] < latest.get((_split(item)[0], None), -1)
        }
    last_events = {process: event for process, event, _ in lines}
    killed_in_get = list(last_events.values()).count("asking")
    if len(missing) > killed_in_get:
        yield f"{sorted(missing)} were lost, and {killed_in_get} consumers died in a get"


def _split(item):
    producer, number = item.split("/")
    return producer, int(number)

"""The soak's check of a queue finds each kind of fault."""

import pytest
from soak.deliveries import delivery_faults

PUTS = "p put-done p/0; p put-done p/1; p put-timed-out p/2; "


@pytest.mark.parametrize(
    ("name", "events", "fault"),
    [
        ("inbox", "c got p/0; c got p/1; c drained", None),
        ("inbox", "c got p/0; c got p/0; c got p/1", "p/0 was delivered 2 times"),
        ("inbox", "c got p/0; c got p/1; c got p/2", "its put had timed out"),
        ("inbox", "c got p/1; d got p/0", "p/0 was delivered after number 1"),
        ("shared", "c got p/1; d got p/0", None),
        ("shared", "c got p/1; c got p/0", "p/0 was delivered after number 1"),
        ("inbox", "c got p/1", "['p/0'] were lost"),
        ("contested", "c got p/0; c drained", "['p/1'] were lost"),
        ("contested", "killed asking; c got p/0; c drained", None),
    ],
)
def test_faults(name, events, fault):
    found = list(delivery_faults(name, (PUTS + events).replace("; ", "\n")))
    assert [fault in each for each in found] == ([True] if fault else [])

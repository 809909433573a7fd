"""Gives the asserts of a shipped test function the detail that pytest gives them in a test.

The function arrives with its asserts already rewritten, which shows the values. The diff of two
values comes from a hook that pytest sets only around a test, under a private name. Should that name
change, a failed assert still shows its values.
"""

import functools
import sys
from typing import Any

_LONGEST_DIFF = 40


def explain_comparisons() -> None:
    util = sys.modules.get("_pytest.assertion.util")
    if util and getattr(util, "_reprcompare", False) is None:
        vars(util)["_reprcompare"] = _explain


def _explain(op: str, left: object, right: object) -> str | None:
    try:
        config = _config()
        answers = config.hook.pytest_assertrepr_compare(
            config=config, op=op, left=left, right=right
        )
        lines = list(next(filter(None, answers)))[:_LONGEST_DIFF]
    except Exception:
        return None
    # The form in which the rewritten assert expects its lines.
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")


@functools.cache
def _config() -> Any:
    import os

    import pytest

    # No settings, conftest or plugin of the user's: this is only for formatting.
    plain = ["-c", os.devnull, "--noconftest", "--assert=plain", "--capture=no", "--color=no"]
    before = dict(os.environ)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS="")
    try:
        config = pytest.Config.fromdictargs({}, plain)
    finally:
        os.environ.clear()
        os.environ.update(before)
    # Older versions of pytest colour a diff through the terminal reporter.
    config.pluginmanager.get_plugin("terminal").pytest_configure(config)  # type: ignore[union-attr]
    return config

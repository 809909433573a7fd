import textwrap
from pathlib import Path

import pytest

from tfcluster.errors import SpecError
from tfcluster.spec import load_spec


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Saves text or bytes as c.yaml in the current folder, and loads it."""
    monkeypatch.chdir(tmp_path)

    def load(content, **options):
        raw = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        Path("c.yaml").write_bytes(raw)
        return load_spec("c.yaml", **options)

    return load


@pytest.fixture
def refusal(load):
    """The one-line message that loading fails with."""

    def refusal(content, **options):
        with pytest.raises(SpecError) as caught:
            load(content, **options)
        assert "\n" not in str(caught.value)
        return str(caught.value)

    return refusal

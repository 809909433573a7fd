import json

import pytest
import yaml
from click.testing import CliRunner

from tfcluster.cli import program

# Before 8.2, click keeps stderr apart only on request.
APART = {"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {}


@pytest.fixture
def render_text(tmp_path):
    """Runs `tfcluster render` on a spec, given as data or as YAML. Returns click's result."""

    def render(spec, *options, to="kubernetes"):
        path = tmp_path / "demo.yaml"
        path.write_text(spec if isinstance(spec, str) else json.dumps(spec))
        # Through the group, since a command keeps the help flags of its first use in a process.
        words = ["render", str(path), "--to", to, *(options or ("--image", "team/train:1"))]
        return CliRunner(**APART).invoke(program, words, catch_exceptions=False)

    return render


@pytest.fixture
def render(render_text):
    """The objects that `tfcluster render` prints."""

    def render(*arguments, **options):
        result = render_text(*arguments, **options)
        assert result.exit_code == 0, result.output
        return list(yaml.safe_load_all(result.stdout))

    return render

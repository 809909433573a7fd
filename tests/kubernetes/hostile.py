"""Text that a shell, YAML or the kubelet would take for more than text."""

import json

WORDS = [
    *("two words", 'it\'s "quoted"', "$HOME", "$(TOKEN)", "$$(TOKEN)", "$$", "$(", "a$", "`id`"),
    *("line\n---\nbreak\n", "-x", "--", "", " ", "y", "1e3", "0o7", "1_000", "~"),
    *("é\u2028😀", "a\\nb"),
]
SECRET = "hunter2 $(OTHER) $$ '\"\n-x"
ENV = {"TOKEN": SECRET, "OTHER": "no", "odd name.1": "007", "EMPTY": ""}
ECHO = (
    "import json, os, sys; "
    f"print('echo', json.dumps([sys.argv[1:], {{name: os.environ[name] for name in {[*ENV]}}}]))"
)


def echoed(output):
    """The arguments and the variables that each run of `python -c ECHO` saw."""
    return [
        json.loads(line.split("echo ", 1)[1]) for line in output.split("\n") if "echo [" in line
    ]

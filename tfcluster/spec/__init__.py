"""The cluster spec: what users write, and the resolved form that everything else reads.

`loading` takes a spec through these steps:

1. `files` and `yaml_text` read it into a `tree`, whose values remember their lines. A TFJob gets
   there through `tfjob`, with `manifest`, `container_env` and `expansion`.
2. `overrides` applies `--set` to the tree.
3. `settings` and `pod_settings` check each key, with the types in `values`.
4. `resolving` checks the rules between keys, and builds the `model`.

`commands`, `hosts` and `roles` say what each task of a resolved spec runs, and where. Of tfcluster
it imports only `names` and `errors`.
"""

from typing import TYPE_CHECKING

from tfcluster.spec.commands import PythonCommand, fill_command, parse_python_command
from tfcluster.spec.hosts import LOCAL_HOST, by_host, place_tasks
from tfcluster.spec.model import Job, Spec, Timeouts
from tfcluster.spec.roles import tf_config

if TYPE_CHECKING:
    from tfcluster.spec.loading import json_schema, load_spec, spec_from_dict, spec_from_flags

__all__ = [
    "LOCAL_HOST",
    "Job",
    "PythonCommand",
    "Spec",
    "Timeouts",
    "by_host",
    "fill_command",
    "json_schema",
    "load_spec",
    "parse_python_command",
    "place_tasks",
    "spec_from_dict",
    "spec_from_flags",
    "tf_config",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # Only a process that reads a spec pays for importing pydantic and PyYAML.
        if name in __all__:
            from tfcluster.spec import loading

            return getattr(loading, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Describes the installed tfcluster's public names, commands and pytest plugin as plain data."""

import dataclasses
import functools
import inspect
from importlib import metadata
from types import SimpleNamespace

import click

import tfcluster
from tfcluster import bench
from tfcluster.cli import options, program

_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__")


def names(cluster):
    """Objects that users are handed come from the cluster, since only they show every attribute."""
    from tfcluster.testing.factory import ClusterFactory

    found = {"tfcluster.__version__": {}}
    for module in (tfcluster, bench):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = _exported(getattr(module, name))
    with tfcluster.connect(cluster.name) as connection:
        for handed in (cluster, cluster["ps:0"], connection):
            cls = next(c for c in type(handed).__mro__ if not c.__name__.startswith("_"))
            found[f"tfcluster.{cls.__name__}"] = _class(cls, handed)
    found["tf_cluster_factory"] = _class(ClusterFactory)
    return found | cluster.run(_names_in_task)[0]


def _names_in_task(task):
    import tensorflow as tf

    handed = {
        "tfcluster.Task": task,
        "Task.barrier()": task.barrier("interface"),
        "Task.variable()": task.variable("interface", 0),
        "Task.share()": task.share([tf.Variable(0.0)], "interface model"),
    }
    found = {name: _class(type(each), each) for name, each in handed.items()}
    return found | {"tfcluster.keras.Sync": _exported(tfcluster.keras.Sync)}


def _exported(thing):
    if not inspect.isclass(thing):
        return {"home": _home(thing), "signature": _signature(thing)}
    found = _class(thing, thing("message")) if issubclass(thing, Exception) else _class(thing)
    if inspect.isfunction(thing.__init__):
        found["signature"] = _signature(thing.__init__, method=True)
    return found


def _class(cls, instance=None):
    """A member's value is its signature, or "" where only its presence counts."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    members = {field.name: "" for field in fields}
    members |= dict.fromkeys(getattr(instance, "__dict__", ()), "")
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items() if _home(base).startswith("tfcluster.") else ():
            has_signature = inspect.isfunction(member) and name not in _PROTOCOLS[1:]
            members[name] = _signature(member, method=True) if has_signature else ""
    return {
        "home": _home(cls),
        "bases": [_home(base) for base in cls.__mro__[1:] if issubclass(base, Exception)],
        "members": {
            name: members[name]
            for name in sorted(members)
            if name in _PROTOCOLS or not name.startswith(("_", "pytest_"))
        },
    }


def _home(thing):
    return f"{thing.__module__}.{thing.__qualname__}"


def _signature(function, method=False):
    parameters = list(inspect.signature(function).parameters.values())[method:]
    if parameters and str(parameters[-1]).startswith("**options"):
        # These are passed on, and the function that gets them has their names and defaults.
        passed = inspect.signature(_receiver(function)).parameters.values()
        own = [each.name for each in parameters]
        parameters[-1:] = [p for p in passed if p.kind == p.KEYWORD_ONLY and p.name not in own]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def _receiver(function):
    from tfcluster.bench.testbed import Testbed

    return Testbed if function.__module__.startswith(bench.__name__) else tfcluster.Task.variable


def commands(command=program, path="tfcluster"):
    params = command.get_params(click.Context(command, **program.context_settings))
    found = {
        path: {
            "takes_dashes": isinstance(command, options.EndsInCommand),
            "arguments": [_parameter(p) for p in params if isinstance(p, click.Argument)],
            "options": {
                flag: _parameter(p)
                for p in params
                if isinstance(p, click.Option)
                for flag in sorted([*p.opts, *p.secondary_opts])
            },
        }
    }
    for name, below in sorted(getattr(command, "commands", {}).items()):
        found |= commands(below, f"{path} {name}")
    return found


def _parameter(parameter):
    """Has only what is set, since each version of click marks the rest in its own way."""
    info = parameter.to_info_dict()
    found = {key: info["type"].get(key) for key in ("min", "max", "choices")}
    found |= {key: info.get(key) for key in ("required", "multiple", "is_flag")}
    found["variadic"] = info["nargs"] == -1
    if isinstance(info["default"], str | int | float | tuple | list):
        found["default"] = info["default"]
    return {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in found.items()
        if value is not None and value is not False
    }


def pytest_plugin():
    (entry,) = metadata.entry_points(group="pytest11", name="tfcluster")
    plugin, markers, flags, scopes = entry.load(), [], [], {}
    plugin.pytest_configure(SimpleNamespace(addinivalue_line=lambda _, line: markers.append(line)))
    if add_options := getattr(plugin, "pytest_addoption", None):
        parser = SimpleNamespace(addoption=lambda *names, **_: flags.extend(names))
        parser.addini, parser.getgroup = (
            lambda name, *_, **__: flags.append(name),
            lambda *_: parser,
        )
        add_options(parser)
    for name, member in vars(plugin).items():
        # pytest 8.4 renamed it.
        mark = functools.partial(inspect.getattr_static, member, default=None)
        if fixture := mark("_fixture_function_marker") or mark("_pytestfixturefunction"):
            scopes[name] = fixture.scope
    return {
        "module": entry.value,
        "fixtures": scopes,
        "markers": {line.partition("(")[0]: True for line in markers},
        "options": dict.fromkeys(flags, True),
    }

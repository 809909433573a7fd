"""Lists what would break for a user between what a release had (`old`) and today's (`new`)."""

import ast
import pkgutil


def data_changes(old, new, varying=(), path=""):
    """Keys may be added. Under a key in `varying`, a value need only keep its type."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key not in new:
                yield f"{path}.{key} is gone"
            else:
                yield from data_changes(old[key], new[key], varying, f"{path}.{key}")
    elif set(path.split(".")) & set(varying):
        if type(old) is not type(new) and None not in (old, new):
            yield f"{path} was like {old!r}, and is {new!r}"
    elif old != new:
        yield f"{path} was {old!r}, and is {new!r}"


def name_changes(old, new):
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if "home" in was and not _is_at(now["home"], was["home"]):
            yield f"{name} is no longer at {was['home']}"
        for base in was.get("bases", ()):
            if not _is_at(now["home"], base):
                yield f"{name} is no longer a {base}"
        if not accepts_old_calls(was.get("signature"), now.get("signature")):
            yield f"{name} took {was['signature']}, and takes {now.get('signature')}"
        for member, signature in was.get("members", {}).items():
            if member not in now["members"]:
                yield f"{name}.{member} is gone"
            elif not accepts_old_calls(signature, now["members"][member]):
                yield f"{name}.{member} took {signature}, and takes {now['members'][member]}"


def _is_at(home, path):
    """Whether importing `path` gives what is now at `home`, or a base class of it."""
    if home == path:
        return True
    try:
        thing, found = pkgutil.resolve_name(home), pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return found in getattr(thing, "__mro__", [thing])


def accepts_old_calls(old, new):
    """Takes signatures as text. Each call that the old one took must mean the same to the new."""
    if not old or not new:
        return not old
    was, now = (ast.parse(f"def f{each}: pass").body[0].args for each in (old, new))
    old_order, new_order = ([p.arg for p in [*s.posonlyargs, *s.args]] for s in (was, now))
    old_defaults, new_defaults = _defaults(was), _defaults(now)
    by_name = {p.arg for p in [*now.args, *now.kwonlyargs]}
    return (
        # A new positional parameter before *args would take the first of those.
        old_order == (new_order if was.vararg else new_order[: len(old_order)])
        and all(p.arg in by_name for p in [*was.args, *was.kwonlyargs])
        and all(value in (None, new_defaults[name]) for name, value in old_defaults.items())
        and all(new_defaults[name] for name in new_defaults.keys() - old_defaults.keys())
        and bool(now.vararg or not was.vararg)
        and bool(now.kwarg or not was.kwarg)
    )


def _defaults(arguments):
    """As source text, or None for a required parameter."""
    positional = [*arguments.posonlyargs, *arguments.args]
    padding = [None] * (len(positional) - len(arguments.defaults))
    nodes = [*padding, *arguments.defaults, *arguments.kw_defaults]
    return {
        parameter.arg: node and ast.unparse(node)
        for parameter, node in zip([*positional, *arguments.kwonlyargs], nodes, strict=True)
    }


def command_changes(old, new):
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
            continue
        if was["takes_dashes"] and not now["takes_dashes"]:
            yield f"{name} no longer takes --"
        before, after = (
            {f"argument {i}": p for i, p in enumerate(each["arguments"], 1)} | each["options"]
            for each in (was, now)
        )
        for label in {**before, **after}:
            if label not in after:
                yield f"{name} {label} is gone"
            elif not _accepts_old_values(before.get(label), after[label]):
                yield f"{name} {label} was {before.get(label)}, and is {after[label]}"


def _accepts_old_values(was, now):
    if was is None:
        return not now.get("required")
    return (
        all(was.get(key) == now.get(key) for key in ("default", "is_flag"))
        and all(now.get(key) for key in ("multiple", "variadic") if was.get(key))
        and (was.get("required") or not now.get("required"))
        and ("choices" not in now or set(was.get("choices", [None])) <= set(now["choices"]))
        and now.get("min", float("-inf")) <= was.get("min", float("-inf"))
        and now.get("max", float("inf")) >= was.get("max", float("inf"))
    )

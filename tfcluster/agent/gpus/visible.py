"""The GPUs that CUDA would show to a process with a given environment."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tfcluster.agent.gpus.nvml import Gpu, Inventory
from tfcluster.errors import LaunchError

# CUDA ignores what follows a number or a whole UUID, so to it "0-3" and "0 1" both mean GPU 0.
_NUMBER = re.compile(r"\s*[+-]?\d{1,9}(?!\d)", re.ASCII)
_UUID = re.compile(r"(?:GPU|MIG)-((?:-*[\da-fA-F]){32}|(?:-*[\da-fA-F])+(?=-*\Z))", re.ASCII)


class Visible(NamedTuple):
    gpus: list[Gpu]  # in PCI bus order
    notes: list[str]  # why the host's other GPUs are left out, for an error message


def visible_gpus(inventory: Inventory, environ: Mapping[str, str]) -> Visible:
    """Raises LaunchError rather than guess which GPUs are meant, as others may be in use."""
    setting = environ.get("CUDA_VISIBLE_DEVICES")
    named, notes = inventory.cards, []
    if setting is not None:
        named, invalid = _named(inventory, setting)
        if named and _NUMBER.match(setting):
            _check_numbering(inventory, named, environ)
        if len(named) < len(inventory.cards) or invalid:
            ending = f', which CUDA reads only up to "{invalid}"' if invalid else ""
            notes.append(f'CUDA_VISIBLE_DEVICES is "{setting}"{ending}.')
    gpus: set[Gpu] = set()
    for gpu in named:
        parts = [part for part in inventory.instances if part.number == gpu.number]
        gpus.update(parts if parts and gpu.instance is None else [gpu])
    ordered = sorted(gpus, key=lambda gpu: (gpu.number, gpu.instance or 0))
    notes += [f"GPU {gpu.label} is unusable: {gpu.fault}." for gpu in ordered if gpu.fault]
    notes += [f"A GPU could not be read: {reason}." for reason in inventory.unreadable]
    return Visible([gpu for gpu in ordered if not gpu.fault], notes)


def _named(inventory: Inventory, setting: str) -> tuple[list[Gpu], str]:
    """The GPUs before the first entry that does not name exactly one, and that entry."""
    find = _by_number if _NUMBER.match(setting) else _by_uuid  # a list cannot mix the two
    named: list[Gpu] = []
    for entry in setting.split(","):
        matches = find(inventory, entry)
        if len(matches) != 1:
            return named, entry
        if matches[0] in named:
            raise LaunchError(
                f'CUDA_VISIBLE_DEVICES is "{setting}", which names a GPU twice. Name each once. '
                "Tasks share a GPU by asking for a fraction, as in `gpus: 0.5`."
            )
        named += matches
    return named, ""


def _by_number(inventory: Inventory, entry: str) -> list[Gpu]:
    match = _NUMBER.match(entry)
    return [card for card in inventory.cards if match and card.number == int(match[0])]


def _by_uuid(inventory: Inventory, entry: str) -> list[Gpu]:
    start = _digits(entry)
    everything = [*inventory.cards, *inventory.instances]
    return [gpu for gpu in everything if start and _digits(gpu.uuid).startswith(start)]


def _digits(uuid: str) -> str:
    match = _UUID.match(uuid)
    return match[1].replace("-", "").lower() if match else ""


def _check_numbering(inventory: Inventory, named: list[Gpu], environ: Mapping[str, str]) -> None:
    if len(named) == len(inventory.cards) and not inventory.unreadable:
        return  # all of them, in whatever order
    advice = "Name the GPUs by the UUIDs that `nvidia-smi -L` prints."
    if inventory.unreadable:
        why = f"one could not be read ({inventory.unreadable[0]})"
    elif inventory.instances:
        why = "some are split by MIG"
    elif (
        # By default CUDA puts the fastest first, by a rule of its own, and equals in bus order.
        environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
        and len({card.model for card in inventory.cards}) > 1
    ):
        why = "they are of different models, which CUDA sorts by speed"
        advice += " Or set CUDA_DEVICE_ORDER=PCI_BUS_ID, and use the numbers of nvidia-smi."
    else:
        return
    raise LaunchError(
        f'It is not certain which GPUs CUDA_VISIBLE_DEVICES="{environ["CUDA_VISIBLE_DEVICES"]}" '
        f"means, since {why}. {advice}"
    )

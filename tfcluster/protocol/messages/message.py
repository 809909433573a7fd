"""The base class of all messages."""

from dataclasses import dataclass


@dataclass
class Message:
    """Its class's name is its kind on the wire, and its subclasses must derive from it directly.

    A field holds what JSON can, except a last one named `data`, which travels as raw bytes.
    """

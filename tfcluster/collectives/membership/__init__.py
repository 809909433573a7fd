"""Connects the members of a group, and decides what becomes of a round that goes wrong.

`member.py` runs a call in the caller's thread, and `errors.py` words its failures. All else runs on
the one thread of `endpoint.py`, which listens at the addresses of `address_book.py` and admits by
`handshake.py`. `rendezvous.py` makes a communicator, and `termination.py` settles a broken round.
It imports `exchange/`.
"""

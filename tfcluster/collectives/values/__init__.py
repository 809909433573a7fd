"""What a collective is given and returns. It does no I/O, and imports nothing else of the package.

`nesting.py` takes a nested value apart and rebuilds it. `signature.py` describes a call, so that
members can compare theirs. `concatenation.py` reads many arrays as one, and `reduction.py` has the
arithmetic.
"""

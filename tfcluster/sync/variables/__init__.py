"""Shared variables: finding, creating, deleting and saving them.

`catalog` opens a variable by name, and `initializer` gives it its first value. `stores` finds its
store in `storage/`, where reads and updates happen. `snapshot` takes all variables at one instant.
`entries`, `placement` and `capacity` keep the books on the home server.

It may import `primitives/`, `transport/`, the handles, and what is below them.
"""

"""Shared variables: finding, creating, deleting and saving them.

`catalog` opens a variable by name, and `initializer` gives it its first value. `stores` finds its
store in `storage/`, where reads and updates happen. `snapshot` takes all variables at one instant.
`entries` is the catalog's format, `placement` chooses servers, and `capacity` checks their memory.

It may import `primitives/`, `transport/`, the handles, and what is below them.
"""

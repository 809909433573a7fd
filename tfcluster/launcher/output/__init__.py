"""What a run shows and stores: the `console`, the `logs`, its `folder` and the final `report`.

Of `launcher/` it may import only `policy/`.
"""

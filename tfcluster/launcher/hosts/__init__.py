"""The launcher's side of its connections to the agents, one for each host.

`fleet` holds the connections. `setup` brings each host to where its tasks can start, and `teardown`
releases it. `orders` turns a spec into messages. `barriers` settles the barriers that span hosts.

Of `launcher/` it may import only `policy/`.
"""

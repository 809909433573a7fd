"""How the launcher, the agents and the tasks talk. Nothing here listens on a TCP port."""

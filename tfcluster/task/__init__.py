"""What runs inside a task: its identity, the fork server, and the loop of a resident task."""

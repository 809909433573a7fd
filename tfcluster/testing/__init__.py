"""What `tfcluster/pytest_plugin.py` loads on first use.

`factory` starts a pytest run's clusters from a warm fork server, and `leaks` fails a test that
leaves a process running. It may import pytest, `client/` and all below it.
"""

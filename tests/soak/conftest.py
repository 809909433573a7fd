from hosts.conftest import sshd, sshd_service  # noqa: F401

"""What runs in pods: the launcher's pod decides, and each task's pod acts."""

"""Renders a spec for Kubernetes. `runtime/` is what then runs in the pods."""

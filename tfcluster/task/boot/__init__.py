"""The folder that goes first on a command's PYTHONPATH. It must hold only sitecustomize."""

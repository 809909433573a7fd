"""Kubeflow's own files, which are no part of this project."""

import os
from pathlib import Path

import pytest


def kubeflow_file(name):
    if not (folder := os.environ.get("TFJOB_SAMPLES")):
        pytest.skip("Kubeflow's TFJob files are not here. TFJOB_SAMPLES can name their folder.")
    return Path(folder, name)

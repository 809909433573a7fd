"""Kubeflow's own files, which are no part of this project."""

import os
from pathlib import Path

import pytest
from programs import ROOT


def kubeflow_file(name):
    """From the folder in TFJOB_SAMPLES, or from shared/tfjob in or beside the checkout."""
    places = [os.environ.get("TFJOB_SAMPLES"), ROOT / "shared/tfjob", ROOT.parent / "shared/tfjob"]
    for folder in map(Path, filter(None, places)):
        if folder.is_dir():
            return folder / name
    pytest.skip("Kubeflow's TFJob files are not here. TFJOB_SAMPLES can name their folder.")

"""Builds a small C library that stands in for a part of the system."""

import os
import shutil
import subprocess

import pytest


def compile_library(source, library):
    if not shutil.which("gcc") and not os.environ.get("CI"):
        pytest.skip(f"{library.name} needs gcc")
    compiler = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=source, text=True, check=True, timeout=60)

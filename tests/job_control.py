"""Runs a launcher as a shell runs a job: TSTP stops only a process that a shell could resume."""

import sys

import psutil

_SHELL = """
import os, subprocess, sys
sys.exit(subprocess.call(sys.argv[1:], preexec_fn=os.setpgrp))
"""
AS_A_JOB = [sys.executable, "-c", _SHELL]


def launcher_of(run):
    (launcher,) = psutil.Process(run.process.pid).children()
    return launcher

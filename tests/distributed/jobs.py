"""Starting real ranks, on this machine only."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.models import ENVIRONMENT

# Plain mpiexec listens on every network interface. This launcher only forks.
LAUNCHER = shutil.which("mpiexec.gforker", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
needs_launcher = pytest.mark.skipif(LAUNCHER is None, reason="needs mpiexec.gforker, from the mpich wheel")


def launch(ranks, *arguments, seconds=150, **environment):
    """Run Python in ``ranks`` processes. At the time limit the launcher is told to stop them, and the test fails."""
    command = [LAUNCHER, "-n", str(ranks), sys.executable, *map(str, arguments)]
    variables = os.environ | ENVIRONMENT | environment
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            output, _ = job.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            job.terminate()
            pytest.fail(f"the job hangs:\n{job.communicate()[0]}")
    return job.returncode, output


def run_program(ranks, name, *arguments, **options):
    return launch(ranks, "-m", "tests.distributed.programs", name, *arguments, **options)

"""Runs scripts in interpreters of their own, for what ends, forks or signals a process."""

import os
import subprocess
import sys
import textwrap

from tests.validation import ROOT


def python(script, prelude="", **environment):
    """What the script prints. It must end cleanly, and a hang fails after two minutes."""
    command = [sys.executable, "-c", prelude + textwrap.dedent(script)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    return result.stdout

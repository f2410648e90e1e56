"""torch is an extra."""

import subprocess
import sys

PROGRAM = """
import sys
sys.modules["torch"] = None
import staticgraph as sg
for call in (lambda: sg.from_torch(None, ()), lambda: sg.compile_torch(None, None, None)):
    try:
        call()
    except sg.Error as error:
        print(error)
"""


def test_both_calls_name_the_extra():
    said = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    assert said.count("staticgraph[torch]") == 2

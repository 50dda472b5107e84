"""How far memory peaks while `load` runs, in a process of its own."""

import subprocess
import sys

MEASURE = """
import re, sys
from fused_moe import load
def kilobytes(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
assert "gguf" not in sys.modules
load(sys.argv[1], 1)  # so that the code is in memory
before = kilobytes("VmRSS")
layer = load(sys.argv[2], int(sys.argv[3]))
print((kilobytes("VmHWM") - before) * 1024 / layer.nbytes, "transformers" in sys.modules)
"""


def peak_over_layer(small, source, layer):
    command = [sys.executable, "-c", MEASURE, str(small), str(source), str(layer)]
    ratio, imported = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert imported == "False"
    return float(ratio)

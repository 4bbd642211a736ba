import subprocess
import sys

import pytest

from tests.server import ROOT


@pytest.mark.download
def test_a_layer_of_a_real_checkpoint(url):
    script = ROOT / "examples/checkpoint_layer.py"
    output = subprocess.check_output([sys.executable, script, url], text=True)
    print(output)
    assert "[256, 1536], agrees with NumPy" in output

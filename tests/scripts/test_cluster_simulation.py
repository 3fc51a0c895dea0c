import subprocess
import sys

import kit
import pytest


@pytest.mark.slow
def test_the_simulated_cluster_is_killed_and_then_completes_its_dataset():
    command = [sys.executable, "-m", "benchmarks.cluster", "200", "16"]
    output = kit.finish(subprocess.Popen(command, cwd=kit.ROOT, stdout=subprocess.PIPE, text=True))
    assert "with 16 units left" in output
    assert "of 2,000,000 samples" in output

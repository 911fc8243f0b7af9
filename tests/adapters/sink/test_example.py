import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "shared_quota.py"


def test_four_processes_stay_within_one_quota(tmp_path):
    output = subprocess.check_output([sys.executable, EXAMPLE], text=True, cwd=tmp_path)
    written, received, delay_ms, quota, busiest = (
        int(line.rpartition(": ")[2]) for line in output.splitlines()
    )
    assert received == written == 3 * quota
    assert 0 <= delay_ms < 900
    assert 0 < busiest <= quota

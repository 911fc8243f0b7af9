import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[3] / "docs" / "examples" / "shared_quota.py"


def test_four_processes_stay_within_one_quota_on_redis(redis_url, tmp_path):
    environment = {**os.environ, "RATELIMITLY_AUTH_KEY": redis_url}
    command = [sys.executable, EXAMPLE]
    output = subprocess.check_output(command, text=True, cwd=tmp_path, env=environment)
    sent, in_first_second = (int(line.rpartition(": ")[2]) for line in output.splitlines())
    assert sent == 400
    assert in_first_second <= 200

"""Many exceptions from a signal handler: `python -m tests.benchmarks.interrupts [COUNT]`.

It fails on a hang, an exception that doesn't reach its caller, a bystander without a grant, a line
that stays stuck, or lookups that stop.
"""

import subprocess
import sys
import time

from tests.benchmarks.servers import ROOT, serve

count = int(sys.argv[1]) if sys.argv[1:] else 100_000
with serve(1) as environment:
    for runtime in sys.argv[2:] or ("blocking", "gevent"):
        started = time.monotonic()
        program = (
            f"import os; os.environ.update({environment!r})\n"
            "from tests.adapters.runtimes import faults\n"
            f"faults.interrupt_at_random({runtime!r}, {count}, {{}})"
        )
        subprocess.run(
            [sys.executable, "-c", program], cwd=ROOT, check=True, timeout=60 + count / 20
        )
        print(f"{runtime}: {count:,} interrupts in {time.monotonic() - started:.0f} s", flush=True)

"""The time of `import optexplore`, in a new interpreter."""

import statistics
import subprocess
import sys

from timing import header, report

CODE = "import time; t = time.perf_counter(); import optexplore; print(time.perf_counter() - t)"
header()
times = [float(subprocess.check_output([sys.executable, "-c", CODE])) for _ in range(9)]
report("seconds", statistics.median(times), at_most=0.1)

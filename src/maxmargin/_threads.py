"""How many threads `n_jobs` means."""

import functools
import os


@functools.cache
def _usable_cores(process: int) -> int:
    """Counts affinity and CPU quota. Reading them is slow, so once for each process."""
    from joblib import cpu_count

    return int(cpu_count())


def thread_count(n_jobs: int | None) -> int:
    """None is every usable core, capped by OMP_NUM_THREADS; -1 is all, -2 all but one."""
    if n_jobs == 1:
        return 1
    cores = _usable_cores(os.getpid())
    if n_jobs is None:
        cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        return min(cores, int(cap)) if cap.isdecimal() and int(cap) > 0 else cores
    return int(min(n_jobs, 8 * cores) if n_jobs > 0 else max(cores + 1 + n_jobs, 1))

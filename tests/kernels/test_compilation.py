"""What depends on how a process starts: the cache, the CPU and the thread limit."""

import ast

from processes import run_script

HALF = """
    import numpy as np
    from gradvitals_kernels import summarize
    from gradvitals_kernels.summary import load_kernels

    patterns = np.arange(2**16, dtype=np.uint16).view(np.float16)
    means = [s.mean for s in summarize(list(np.repeat(patterns, 129).reshape(-1, 129)))]
    np.testing.assert_array_equal(means, np.where(np.isfinite(patterns), patterns, np.nan))
    print(sum(load_kernels().scan_alone.stats.cache_hits.values()))
"""


def test_a_plain_cpu_reads_float16_and_the_second_start_uses_the_cache(tmp_path):
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert [run_script(HALF, **environment).stdout for _ in range(2)] == ["0\n", "1\n"]


def test_kernels_work_where_no_cache_folder_is_usable():
    # With this locator alone, and no NUMBA_CACHE_DIR, numba finds nowhere to write, even as root.
    environment = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    assert run_script(HALF, **environment).stdout == "0\n"


def test_helpers_keep_to_omp_num_threads():
    source = """
        import os, threading, numpy as np
        from gradvitals_kernels import summarize
        summarize([np.ones(2**23)])
        print((threading.active_count(), min(len(os.sched_getaffinity(0)), int(os.environ["OMP_NUM_THREADS"]))))
    """
    for limit in "12":
        threads, allowed = ast.literal_eval(run_script(source, OMP_NUM_THREADS=limit).stdout)
        assert threads == allowed


def test_the_scan_releases_the_gil():
    source = """
        import sys, threading, time, numpy as np
        from gradvitals_kernels import summarize
        from gradvitals_kernels.spans import locate
        from gradvitals_kernels.summary import summarize_spans

        spans, ticks = locate([np.ones(2**24)] * 8), []
        summarize_spans(spans)
        sys.setswitchinterval(1000)  # so the other thread runs only when this one lets go

        def tick():
            while True:
                ticks.append(time.sleep(0.0001))

        threading.Thread(target=tick, daemon=True).start()
        before = len(ticks)
        summarize_spans(spans)
        print(len(ticks) > before)
    """
    assert run_script(source, OMP_NUM_THREADS="1").stdout == "True\n"

"""Peak memory of `generate --input` on 10,000 and on 100,000 rows, with the built-in tiny model.

    python benchmarks/generation_memory.py

Exits with 1 if the larger file takes over 5% more.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_UP = 300  # rows; it fills the cache of compiled programs, as compiling would set the peak


def peak_mib(folder, count):
    rows, answers = folder / f"{count}.jsonl", folder / f"{count}.answers.jsonl"
    with rows.open("w") as file:
        file.writelines(json.dumps({"prompt": f"{n:06}", "note": "x" * 500}) + "\n" for n in range(count))
    command = [sys.executable, "-m", "kithara_lite", "generate", f"--config={folder / 'run.yaml'}"]
    command += [f"--input={rows}", f"--output={answers}", "--max-new-tokens=2"]
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    with answers.open() as file:
        assert (status, sum(1 for _ in file)) == (0, count)
    seconds = {"seconds": round(time.perf_counter() - start), "cpu_seconds": round(usage.ru_utime)}
    print(json.dumps({"rows": count, "peak_mib": usage.ru_maxrss // 1024} | seconds), flush=True)
    return usage.ru_maxrss / 1024


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = {"name": "builtin:tiny", "precision": "float32"}
        config = {"model": model, "cache_dir": str(folder / "cache"), "output_dir": str(folder / "run")}
        (folder / "run.yaml").write_text(json.dumps(config))
        _, small, large = (peak_mib(folder, count) for count in (WARM_UP, 10_000, 100_000))
    return 0 if large <= 1.05 * small else 1


if __name__ == "__main__":
    sys.exit(main())

"""Real clients against an emulator that refuses some reads, where nothing but loopback can be reached."""

import importlib.util
import os
import subprocess
import sys
from urllib.parse import unquote

import pytest

from tests.extras.test_buckets import EMULATED, PORT
from tests.support.isolation import isolated


def test_a_403_or_503_from_a_bucket_is_never_damage():
    if not all(map(importlib.util.find_spec, ["gcsfs", "gcp_storage_emulator"])):
        pytest.skip("gcsfs or gcp-storage-emulator is not installed.")
    command = isolated(sys.executable, "-m", __name__)
    driver = subprocess.run(command, env=os.environ | EMULATED, capture_output=True, text=True, timeout=900)
    assert driver.returncode == 0, driver.stderr[-5000:]
    assert driver.stderr.count("is damaged") == 1  # the one that is


def drive():
    import jax
    from gcp_storage_emulator import server as emulator

    from kithara_lite import Checkpointer, UserError, storage

    fault, answer = {"times": 0}, emulator.RequestHandler.do_GET

    def answer_or_refuse(handler):
        if not (fault["times"] and fault["at"] in unquote(handler.path)):
            return answer(handler)
        fault["times"] -= 1
        return handler.send_error(fault["status"])

    emulator.RequestHandler.do_GET, storage.RETRY_SECONDS = answer_or_refuse, 0
    server = emulator.create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket")
    server.start()
    try:
        state = {"numbers": jax.random.normal(jax.random.key(0), (5000,))}
        for step in (1, 2):
            Checkpointer("gs://bucket/run", use_async=False).save_state(step, state, {"step": step})

        def restored_step():
            return Checkpointer("gs://bucket/run").restore_state(state)[1]["step"]

        for place in ("run", "2/_CHECKPOINT_METADATA", "2/state/_METADATA", "2/state/manifest", "/d/"):
            fault.update(at=place, status=403, times=10**6)
            with pytest.raises(UserError, match="Could not read"):
                restored_step()
            for status in (403, 503):
                fault.update(status=status, times=1)
                assert (restored_step(), fault["times"]) == (2, 0), (place, status)

        bucket = storage.filesystem("gs://bucket")
        for name in bucket.find("bucket/run/2/state"):
            if "/d/" in name:
                bucket.rm_file(name)
        assert restored_step() == 1
    finally:
        server.stop()


if __name__ == "__main__":
    drive()

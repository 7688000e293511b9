"""A whole run in a gs:// folder, against an emulator, where nothing but loopback can be reached."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.isolation import isolated
from tests.support.small_runs import assert_same_run, finish, host_settings, small_config, start

PORT = 9023
# Every client goes to the emulator, with no credentials, and none asks where it is running.
EMULATED = {
    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{PORT}",
    "TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{PORT}",
    "TENSORSTORE_GCS_BACKEND": "gcs",
    "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
    "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent.json",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
}


def test_two_hosts_save_to_a_bucket_and_one_resumes_and_exports_there(tmp_path):
    if not all(map(importlib.util.find_spec, ["gcsfs", "gcp_storage_emulator"])):
        pytest.skip("gcsfs or gcp-storage-emulator is not installed.")
    config = small_config(tmp_path)
    command = isolated(sys.executable, "-m", __name__, config, tmp_path / "copy")
    driver = subprocess.run(command, env=os.environ | EMULATED, capture_output=True, text=True, timeout=900)
    assert driver.returncode == 0, driver.stderr[-5000:]
    finish(start(config, tmp_path / "local", devices=4))
    assert_same_run(tmp_path / "copy", tmp_path / "local", tolerance=1e-4)
    assert sorted(path.name for path in (tmp_path / "copy/checkpoints").glob("[0-9]*")) == ["12", "9"]


def drive(config, copy):
    import gcsfs
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket")
    server.start()
    try:
        bucket = gcsfs.GCSFileSystem(use_listings_cache=False)
        bucket.pipe("bucket/rows.jsonl", Path(config).with_name("rows.jsonl").read_bytes())
        run = (config, "gs://bucket/run", "data.train=gs://bucket/rows.jsonl")
        pair = [start(*run, "train.time_limit_minutes=0.0001", *settings) for settings in host_settings()]
        finish(*pair, status=75)
        bucket.pipe("bucket/run/checkpoints/2/_CHECKPOINT_METADATA", b"left by a save that was cut off")
        assert "Resuming from step 1 " in finish(start(*run, devices=4))[0]
        for name in bucket.find("bucket/run"):
            bucket.get_file(name, str(Path(copy, name.removeprefix("bucket/run/"))))
    finally:
        server.stop()


if __name__ == "__main__":
    drive(*sys.argv[1:])

"""A model loads from a bucket emulator and is exported to it, on a disk that is too small for it.

    python benchmarks/small_disk.py [--layers 18] [--hidden 2048] [--disk-mb 1000]

The loading process has a tmpfs for its working folder, home, caches and temporary files. It exports
twice: the weights that it loaded, and an untrained adapter's merge, which reads the base again. Both must
equal the source, as the safetensors library reads them. Needs `unshare`, gcsfs, gcp-storage-emulator, and
memory for the model four times, since the emulator holds its objects there.
"""

import argparse
import hashlib
import os
import shutil
import socketserver
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PORT = 9023
EMULATED = {
    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{PORT}",
    "FSSPEC_GCS_TOKEN": "anon",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "8",
}
# Loopback alone, and mounts of its own.
ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--mount"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]
ON_THE_DISK = (
    "HOME",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "HF_HOME",
    "KITHARA_LITE_CACHE",
    "JAX_COMPILATION_CACHE_DIR",
)
LOAD_AND_EXPORT = """
import sys
from kithara_lite import Model
from kithara_lite.formats import tensors

tensors.SHARD_BYTES, rank = int(sys.argv[1]), int(sys.argv[2])
model = Model.from_preset("gs://bucket/base", lora_rank=rank or None, precision="float32")
model.save_in_hf_format("gs://bucket/out", "float32")
"""


def upload_model(bucket, layers: int, hidden: int) -> None:
    from kithara_lite.formats import tensors
    from kithara_lite.formats.random_model import write_random_model

    config = {"model_type": "mistral", "num_attention_heads": 16, "num_key_value_heads": 8}
    config |= {"hidden_size": hidden, "intermediate_size": 3 * hidden, "vocab_size": 16 * hidden}
    tensors.SHARD_BYTES = 64 * hidden**2
    with tempfile.TemporaryDirectory() as folder:
        for file in write_random_model(folder, config | {"num_hidden_layers": layers}, jitter=0.1).iterdir():
            bucket.put_file(str(file), f"bucket/base/{file.name}")


def tensor_digests(bucket, folder: str) -> dict[str, tuple]:
    from safetensors.numpy import load

    # Adding 0 turns -0.0 into the 0.0 that it equals, as a merge does.
    return {
        name: (array.shape, array.dtype, hashlib.sha1(array + 0).hexdigest())
        for file in bucket.glob(f"{folder}/*.safetensors")
        for name, array in load(bucket.cat_file(file)).items()
    }


def run_on(disk: str, rank: int) -> int:
    """Load and export, and give the most of the disk that was seen in use."""
    # Each shard is still larger than the disk. The emulator copies a whole upload for each block of it.
    shard_bytes = int(1.25 * shutil.disk_usage(disk).total)
    settings = dict.fromkeys(ON_THE_DISK, disk) | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    command, used = [sys.executable, "-c", LOAD_AND_EXPORT, str(shard_bytes), str(rank)], 0
    with subprocess.Popen(command, cwd=disk, env=os.environ | settings) as process:
        while process.poll() is None:
            used = max(used, shutil.disk_usage(disk).used)
            time.sleep(0.05)
    if process.returncode:
        sys.exit("The load or the export failed.")
    return used


def measure(options: argparse.Namespace, disk: str) -> None:
    import gcsfs
    from gcp_storage_emulator.server import create_server

    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={options.disk_mb}000000", "none", disk], check=True)
    # gcsfs cancels requests that it no longer needs, and the emulator would print a traceback for each.
    socketserver.BaseServer.handle_error = lambda *arguments: None
    server = create_server("127.0.0.1", PORT, in_memory=True, default_bucket="bucket")
    server.start()
    try:
        bucket = gcsfs.GCSFileSystem(use_listings_cache=False)
        upload_model(bucket, options.layers, options.hidden)
        source, size, free = (
            tensor_digests(bucket, "bucket/base"),
            bucket.du("bucket"),
            shutil.disk_usage(disk).free,
        )
        print(f"A model of {size / 1e6:,.0f} MB, and a disk with {free / 1e6:,.0f} MB free.", flush=True)
        if size <= free:
            sys.exit("The model fits on the disk, so this would show nothing.")
        for kind in options.exports:
            used = run_on(disk, rank=4 if kind == "merged" else 0)
            if not source or tensor_digests(bucket, "bucket/out") != source:
                sys.exit(f"The {kind} export: its tensors differ from the source's.")
            print(
                f"The {kind} export: all {len(source)} tensors equal; {used / 1e6:.1f} MB of disk used.",
                flush=True,
            )
            for file in bucket.find("bucket/out"):
                bucket.rm_file(file)
    finally:
        server.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, default=18)
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--disk-mb", type=int, default=1000)
    parser.add_argument("--exports", nargs="+", choices=["full", "merged"], default=["full", "merged"])
    parser.add_argument("--mount-at", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.mount_at:
        measure(options, options.mount_at)
    else:
        with tempfile.TemporaryDirectory() as disk:
            again = [*ISOLATED, sys.executable, *sys.argv, "--mount-at", disk]
            sys.exit(subprocess.run(again, env=os.environ | EMULATED).returncode)

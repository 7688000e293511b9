"""What this machine says about itself, in its files and environment. Nothing here uses JAX or the network."""

import importlib.metadata
import importlib.util
import os
from contextlib import suppress
from pathlib import Path

import psutil

from kithara_lite.errors import UserError

PCI_DEVICES = Path("/sys/bus/pci/devices")
_CGROUPS = Path("/sys/fs/cgroup")
_GOOGLE = "0x1ae0"
_TPU_DEVICE_IDS = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v2 and v3, v4 ... 7x


def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def host_bytes() -> int:
    """The machine's RAM, or less in a container or a Slurm job."""
    limits = [psutil.virtual_memory().total]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                files = (
                    _CGROUPS / folder / "memory.max",
                    _CGROUPS / "memory" / folder / "memory.limit_in_bytes",
                )
                texts = [file.read_text().strip() for file in files if file.is_file()]
                limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def has_libtpu() -> bool:
    return importlib.util.find_spec("libtpu") is not None or "TPU_LIBRARY_PATH" in os.environ


def attached_tpu_chips() -> int:
    vendors = [path for path in PCI_DEVICES.glob("*/vendor") if path.read_text().strip() == _GOOGLE]
    return sum(path.with_name("device").read_text().strip() in _TPU_DEVICE_IDS for path in vendors)


def accelerators() -> str | None:
    """This machine's TPU chips or GPU in words, or None if it has neither."""
    if chips := attached_tpu_chips():
        return f"{chips} TPU chips"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return "a GPU" if Path("/dev/nvidia0").exists() and not hidden else None


def unused_accelerator(platform: str) -> str | None:
    """A message for the user, if JAX runs on the CPU although the machine has an accelerator."""
    if platform == "cpu" and (unused := accelerators()):
        return f"This machine has {unused}, but JAX runs on the CPU. {why_no_accelerator()}"
    return None


def why_no_accelerator() -> str:
    """The likeliest reason that JAX failed to start, or fell back to the CPU, and its fix."""
    chosen = os.environ.get("JAX_PLATFORMS")
    if chosen and (chosen.startswith("cpu") or not accelerators()):
        return f"JAX_PLATFORMS is set to {chosen}. Unset it."
    if not attached_tpu_chips():
        return "No TPU is attached. For a GPU, check nvidia-smi and run: pip install 'kithara-lite[cuda]'"
    if not has_libtpu():
        return "The TPU library is not installed. Run: pip install 'kithara-lite[tpu]'"
    return (
        "One process at a time can use a TPU: look for another with `sudo lsof /dev/accel* /dev/vfio/*`. "
        "A container needs --privileged, and a pod needs the command on all of its workers at once."
    )


def may_be_tpu_pod() -> bool:
    """Whether this machine has TPUs and nothing here says that it is the only host."""
    if not attached_tpu_chips() or "tpu" not in (os.environ.get("JAX_PLATFORMS") or "tpu"):
        return False
    if int(os.environ.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return True
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        return False
    # GKE, Vertex AI, Colab and Kaggle list the hosts. A TPU VM leaves that to its metadata server.
    hosts = _listed_hosts()
    return "," in hosts if hosts else "TPU_SKIP_MDS_QUERY" not in os.environ


def _listed_hosts() -> str | None:
    """The slice's hosts, with commas between them, from the first of the places that JAX looks in."""
    if not (path := os.environ.get("TPU_PROCESS_ADDRESSES_PATH")):
        return os.environ.get("TPU_PROCESS_ADDRESSES") or os.environ.get("TPU_WORKER_HOSTNAMES")
    try:
        hosts, problem = Path(path).read_text(encoding="utf-8").strip(), "It is empty"
    except (OSError, UnicodeError) as error:
        hosts, problem = "", str(error)
    if not hosts:
        raise UserError(
            f"TPU_PROCESS_ADDRESSES_PATH is {path}, which should list the slice's hosts. {problem}. "
            "Mount that file, or unset the variable."
        )
    os.environ["TPU_PROCESS_ADDRESSES"] = hosts  # JAX 0.10 knows the list only by this name
    return hosts


def slurm_tasks() -> int:
    """How many copies of this program srun started. A batch script or an interactive shell is one."""
    if "SLURM_PTY_PORT" in os.environ:
        return 1
    return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 1)


def slurm_gpu_share() -> list[int]:
    """This task's part of the GPUs that it sees, or [] for all. JAX by itself would take only one."""
    tasks_here = slurm_tasks() // int(os.environ.get("SLURM_STEP_NUM_NODES") or 1)
    visible = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    already_shared_out = "SLURM_GPUS_PER_TASK" in os.environ or visible < tasks_here
    if tasks_here <= 1 or already_shared_out:
        return []
    share = visible // tasks_here
    first = int(os.environ["SLURM_LOCALID"]) * share
    return list(range(first, first + share))

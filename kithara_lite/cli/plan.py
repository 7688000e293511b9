"""`kithara-lite plan`: whether a run fits, and on what, from its config alone."""

import argparse
import os
from typing import Any

TAKES_CONFIG = True

# Unless it is told what machine it is on, libtpu asks the cloud's metadata server as it loads.
_OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "true",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tpu", help="a slice, such as v5e:2x2 or v5litepod-4 (default: the smallest that fits)"
    )
    parser.add_argument("--compile", action="store_true", help="ask the real TPU compiler; takes minutes")
    parser.add_argument("--dump-hlo", metavar="FILE", help="compile, and write the program's text (or .gz)")


def run(args: argparse.Namespace) -> dict[str, Any]:
    os.environ.update(_OFFLINE)
    from kithara_lite.api.planned import planned_step
    from kithara_lite.planning.plan import plan

    compiles = args.compile or args.dump_hlo is not None
    return plan(args.config, args.tpu, planned_step if compiles else None, args.dump_hlo)

"""`kithara-lite plan`: whether a run fits and on what, how long it takes and what it costs."""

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
        "--tpu", help="a slice, such as v5e:2x2 or v5litepod-4 (default: the cheapest that fits)"
    )
    parser.add_argument("--compile", action="store_true", help="ask the real TPU compiler; takes minutes")
    parser.add_argument("--dump-hlo", metavar="FILE", help="compile, and write the program's text (or .gz)")
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        metavar="DOLLARS",
        help="for a chip and an hour, such as v6e=1.35; with --tpu the number alone (default: list prices)",
    )
    parser.add_argument("--read-data", action="store_true", help="read all the data, even if large or remote")


def run(args: argparse.Namespace) -> dict[str, Any]:
    os.environ.update(_OFFLINE)
    from kithara_lite.planning.plan import plan

    if not args.compile and args.dump_hlo is None:
        return plan(args.config, args.tpu, None, None, args.price, args.read_data)
    from kithara_lite.planning.compiler import compile_planned_step

    return plan(args.config, args.tpu, compile_planned_step, args.dump_hlo, args.price, reads_all=True)

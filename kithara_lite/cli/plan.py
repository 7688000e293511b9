"""`kithara-lite plan`: whether a run fits and on what, how long it takes and what it costs."""

import argparse
import os
from typing import Any

from kithara_lite.planning.gpus import parse_gpus
from kithara_lite.planning.hardware import Hardware, parse_slice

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
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--tpu", help="a slice, such as v5e:2x2 or v5litepod-4 (default: the cheapest that fits)"
    )
    where.add_argument("--gpu", help="a card and how many, such as h100:8 or 4090")
    parser.add_argument("--compile", action="store_true", help="ask the real compiler; takes minutes")
    parser.add_argument(
        "--program", choices=("train", "prefill", "decode"), help="compile this program (default: train)"
    )
    parser.add_argument("--dump-hlo", metavar="FILE", help="compile, and write the program's text (or .gz)")
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        metavar="DOLLARS",
        help="for a chip and an hour: v6e=1.35, or with --tpu or --gpu a number (default: list prices)",
    )
    parser.add_argument("--read-data", action="store_true", help="read all the data, even if large or remote")


def run(args: argparse.Namespace) -> dict[str, Any]:
    os.environ.update(_OFFLINE)
    from kithara_lite.planning.plan import plan

    hardware: Hardware | None = None if args.tpu is None else parse_slice(args.tpu)
    if args.gpu is not None:
        hardware = parse_gpus(args.gpu)
    program = args.program or ("train" if args.compile or args.dump_hlo is not None else None)
    return plan(args.config, hardware, program, args.dump_hlo, args.price, args.read_data or bool(program))

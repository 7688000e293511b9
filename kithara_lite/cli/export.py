"""`kithara-lite export`."""

import argparse
from typing import Any, get_args

from kithara_lite.config.schema import ExportDtype
from kithara_lite.console import say
from kithara_lite.errors import UserError

TAKES_CONFIG = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--to", required=True, metavar="DIR", help="a new or empty folder, local or gs://")
    parser.add_argument(
        "--format",
        choices=("adapter", "merged", "keras-hub"),
        help="a PEFT adapter, a whole Hugging Face model, or a KerasHub preset (default: as the run ends)",
    )
    parser.add_argument(
        "--dtype", choices=get_args(ExportDtype), help="of a whole model (default: the config's output_dtype)"
    )
    parser.add_argument("--push-to-hub", metavar="REPO", help="also upload it to this private repository")


def run(args: argparse.Namespace) -> dict[str, Any]:
    from kithara_lite.api.from_config import open_run, restore_run
    from kithara_lite.formats.destination import push_to_hub
    from kithara_lite.parallel.hosts import from_first_host
    from kithara_lite.run.outputs import RunOutputs

    model = open_run(args.config)
    config, step = model.config, restore_run(model)
    kind = args.format or ("adapter" if config.lora or config.model.adapter else "merged")
    if step is None and not config.model.adapter:
        raise UserError(
            f"{config.output_dir} has no checkpoint to export. Train first, with the same output_dir."
        )
    dtype = args.dtype or ("auto" if kind == "adapter" else config.output_dtype)
    scores = {} if step is None else RunOutputs(config).checkpointer().scores(step)
    if kind == "keras-hub":
        model.export(scores).write_keras_hub(args.to, dtype)
    else:
        model.save_in_hf_format(args.to, dtype, only_save_adapters=kind == "adapter", scores=scores)
    say(f"Wrote {args.to}")
    if args.push_to_hub:
        from_first_host(lambda: push_to_hub(args.to, args.push_to_hub))
    return {"folder": args.to, "format": kind, "step": step}

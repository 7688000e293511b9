"""The quick start's held-out loss, before and after tuning, with the frozen matrices in each form."""

import json
import tempfile

from kithara_lite import Trainer


def main():
    for scheme in (None, "int8", "nf4"):
        with tempfile.TemporaryDirectory() as folder:
            overrides = {"model.quantize": scheme, "report.samples": 0, "output_dir": folder}
            result = Trainer.from_config("quickstart.yaml", overrides).train()
        print(
            json.dumps(
                {"quantize": scheme, "before": result.history[0]["eval_loss"], "after": result.eval_loss}
            )
        )


if __name__ == "__main__":
    main()

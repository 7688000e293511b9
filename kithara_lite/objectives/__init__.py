"""The training methods, a file each. `config/objectives.py` lists them."""

import importlib

from kithara_lite.config.objectives import OBJECTIVES
from kithara_lite.config.schema import TrainConfig
from kithara_lite.training.objective import Objective


def objective_from_config(settings: TrainConfig) -> Objective:
    method = importlib.import_module(f"{__name__}.{settings.objective}").OBJECTIVE
    return method(**{key: getattr(settings, key) for key in OBJECTIVES[settings.objective]})

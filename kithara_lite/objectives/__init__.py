"""The training methods, a file each. `config/objectives.py` lists them."""

import importlib

from kithara_lite.config.objectives import OBJECTIVES, SECTIONS, MethodSection
from kithara_lite.config.schema import Config, TrainConfig
from kithara_lite.training.objective import Objective


def objective_from_config(config: Config) -> Objective:
    return named_objective(config.train, config.method)


def named_objective(settings: TrainConfig, section: MethodSection) -> Objective:
    name = settings.objective
    keys = {key: getattr(settings, key) for key in OBJECTIVES[name]}
    method = importlib.import_module(f"{__name__}.{name}").OBJECTIVE
    return method(**keys, **({"settings": section} if name in SECTIONS else {}))

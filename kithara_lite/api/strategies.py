"""Kithara's `sharding_strategy` as a mesh."""

from collections.abc import Mapping

from kithara_lite.config.loading import load_section
from kithara_lite.config.schema import MeshConfig
from kithara_lite.errors import UserError, suggest

AUTO = (None, "auto")  # a Model starts from FSDP, and a run may move it
_STRATEGIES = {
    "auto": MeshConfig(),
    "fsdp": MeshConfig(),
    "data": MeshConfig(data=-1, fsdp=1),
    "tensor": MeshConfig(fsdp=1, tensor=-1),
}


def mesh_config(sharding_strategy: str | Mapping[str, int] | None) -> MeshConfig:
    if isinstance(sharding_strategy, Mapping):
        return load_section(MeshConfig, sharding_strategy, "sharding_strategy")
    name = sharding_strategy or "fsdp"
    if not isinstance(name, str) or name not in _STRATEGIES:
        raise UserError(
            f"sharding_strategy is {name!r}. Weights are sharded by their logical axes, so give a name or "
            f"the mesh's sizes, such as {{'fsdp': -1, 'tensor': 2}}. {suggest(str(name), _STRATEGIES)}"
        )
    return _STRATEGIES[name]

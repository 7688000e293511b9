"""What each TPU kernel of a lowered program needs of vector memory (VMEM) and scalar memory (SMEM).

    for kernel in kernel_memory(lowered.as_text()):
        assert kernel.fits, kernel

The counts are read from the kernel's Mosaic module, since the back end that lays it out is in libtpu. They
are pessimistic: every vector is taken to be stored whole for as long as it is needed, where the back end
keeps some in registers.
"""

import base64
import json
import math
import re
from typing import NamedTuple

from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir
from jax.interpreters import mlir

VMEM_LIMIT = 16 * 2**20  # a kernel's share by default; a v6e's is twice that
SMEM_LIMIT = 2**20
_VIEWS = ("shape_cast", "broadcast", "constant", "iota", "repeat")  # these take no room of their own


class KernelMemory(NamedTuple):
    name: str
    vmem: int  # bytes: two buffers for each block, the scratch, and the most values that are live at once
    smem: int  # bytes: the tables

    @property
    def fits(self):
        return self.vmem <= VMEM_LIMIT and self.smem <= SMEM_LIMIT


def kernel_memory(program):
    """For StableHLO text: one count for each distinct kernel."""
    found = re.findall(r'@tpu_custom_call\(.*?backend_config = "([^"]*)".*?kernel_name = "([^"]*)"', program)
    return [_counted(name, json.loads(_unescaped(config))) for config, name in dict.fromkeys(found)]


def _unescaped(text):
    return re.sub(r"\\([0-9A-F]{2})", lambda match: chr(int(match[1], 16)), text)


def _counted(name, config):
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(base64.b64decode(config["custom_call_config"]["body"]))
        [kernel] = [one for one in module.body.operations if "scratch_operands" in one.attributes]
        body = kernel.regions[0].blocks[0]
        types = [str(argument.type) for argument in body.arguments]
        first_scratch = len(types) - kernel.attributes["scratch_operands"].value
        buffers = sum(
            _bytes(one) * (1 if n >= first_scratch else 2) for n, one in enumerate(types) if "vmem" in one
        )
        tables = sum(_bytes(one) for one in types if "smem" in one)
        return KernelMemory(name, buffers + _most_live(body), tables)


def _bytes(type_name):
    """Of a memref or a vector, in whole tiles of 8 by 128 words."""
    if not (found := re.match(r"(?:memref|vector)<((?:\d+x)+)[a-z]+(\d+)", type_name)):
        return 0
    *outer, lanes = map(int, found[1].split("x")[:-1])
    size = max(int(found[2]) // 8, 1)
    if outer:
        outer[-1] += -outer[-1] % (8 * 4 // size)
    return math.prod(outer) * (lanes + -lanes % 128) * size


def _inner_blocks(operation):
    return [block for region in operation.regions for block in region.blocks]


def _operands(operation):
    inner = (one for block in _inner_blocks(operation) for one in block.operations)
    return [*operation.operands, *(value for one in inner for value in _operands(one))]


def _most_live(block):
    """A result may take the place of an operand that nothing later needs."""
    operations = list(block.operations)
    last_use = {value: n for n, one in enumerate(operations) for value in _operands(one)}
    live, most = {}, 0
    for n, operation in enumerate(operations):
        most = max(most, sum(live.values()) + max(map(_most_live, _inner_blocks(operation)), default=0))
        if not operation.name.endswith(_VIEWS):
            live |= {value: _bytes(str(value.type)) for value in operation.results}
        live = {value: size for value, size in live.items() if last_use.get(value, n) > n}
    return most

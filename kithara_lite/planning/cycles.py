"""Adds up the cycle estimates that the TPU compiler leaves in a compiled program's text."""

import re
from functools import cache

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}$", re.MULTILINE | re.DOTALL)
_ESTIMATE = re.compile(r'"estimated_cycles":"(\d+)"')
_CONTROL_FLOW = re.compile(r" (while|conditional|call)\(")


def total_cycles(hlo: str) -> int:
    """Of one update. Attention kernels and collectives have no estimate, so they are left out."""
    found = _COMPUTATION.findall(hlo)
    bodies = {name: body for _, name, body in found}

    @cache
    def of_computation(name: str) -> int:
        return sum(map(of_instruction, bodies[name].splitlines()))

    def of_instruction(line: str) -> int:
        kind = match[1] if (match := _CONTROL_FLOW.search(line)) else None
        if kind == "while":
            return _trips(bodies[_named(line, "condition")[0]]) * of_computation(_named(line, "body")[0])
        if kind:
            return max(map(of_computation, _named(line, "to_apply|branch_computations|\\w+e_computation")))
        estimate = _ESTIMATE.search(line)
        return int(estimate[1]) if estimate and "tpu_custom_call" not in line else 0

    return of_computation(next(name for is_entry, name, _ in found if is_entry))


def _named(line: str, attribute: str) -> list[str]:
    """The computations that an instruction's attribute refers to."""
    values = re.findall(rf"\b(?:{attribute})=(\{{[^}}]*\}}|\S+)", line)
    return re.findall(r"%([\w.-]+)", " ".join(values))


def _trips(condition: str) -> int:
    """A counter is compared with a constant. The loop over a dispatch's updates has none, and counts once."""
    constants = dict(re.findall(r"%(\S+) = [su]32\[\]\S* constant\((\d+)\)", condition))
    compared = re.search(r"ROOT .* compare\(%\S+, %([\w.-]+)\)", condition)
    return int(constants.get(compared[1], 1)) if compared else 1

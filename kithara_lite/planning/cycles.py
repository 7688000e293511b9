"""A step's time, from the compiler's cycle estimates and the collectives in a compiled program's text."""

import math
import re
from collections import Counter
from functools import cache

from kithara_lite.planning.hardware import Slice
from kithara_lite.planning.timing import StepTime

_COMPUTATION = re.compile(
    r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}(?:, execution[^\n]*)?$", re.MULTILINE | re.DOTALL
)
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
_DECLARED_FLOPS = re.compile(r'"cost_estimate":\{[^}]*?"flops":"?(\d+)')
_GROUPED_MATMUL = re.compile(r"jit\(t?gmm\)")  # in an instruction's op_name
_CONTROL_FLOW = re.compile(r" (while|conditional|call)\(")
_COLLECTIVE = re.compile(
    r" = (?P<result>.*?) (?P<kind>all-gather|all-reduce|reduce-scatter|(ragged-)?all-to-all|"
    r"collective-permute)(?P<start>-start)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sides>[\d,]*)\]")
_COLLECTIVE_LATENCY = 5e-6


def compiled_time(hlo: str, tpu: Slice) -> StepTime:
    """Of one update. Traffic goes at the links' full speed, and kernels at the chip's peak."""
    totals = count(hlo)
    blocking, overlapped = (
        totals[f"{kind} bytes"] / tpu.bandwidth + totals[kind] * _COLLECTIVE_LATENCY
        for kind in ("blocking", "overlapped")
    )
    compute, kernels = totals["cycles"] / tpu.chip.clock_hz, totals["kernel flops"] / tpu.chip.flops
    return StepTime(compute + totals["product flops"] / tpu.chip.flops, kernels, blocking, overlapped)


def total_cycles(hlo: str) -> int:
    """Of one update. Attention kernels and collectives have no estimate, so they are left out."""
    return count(hlo)["cycles"]


def count(hlo: str) -> Counter[str]:
    """Cycles, the FLOPs that kernels declare, and the number and bytes of each sort of collective."""
    found = _COMPUTATION.findall(hlo)
    # A kernel's attributes may run over several lines, which are not indented.
    bodies = {name: re.split(r"\n(?=  )", body) for _, name, body in found}

    @cache
    def of_computation(name: str) -> Counter[str]:
        return sum(map(of_instruction, bodies[name]), Counter())

    def of_instruction(line: str) -> Counter[str]:
        kind = match[1] if (match := _CONTROL_FLOW.search(line)) else None
        if kind == "while":
            trips = _trips("\n".join(bodies[_named(line, "condition")[0]]))
            return Counter({key: trips * one for key, one in of_computation(_named(line, "body")[0]).items()})
        if kind:
            choices = _named(line, "to_apply|branch_computations|\\w+e_computation")
            return max(map(of_computation, choices), key=Counter.total)
        if "tpu_custom_call" in line:
            kind = "product flops" if _GROUPED_MATMUL.search(line) else "kernel flops"
            return Counter({kind: sum(map(int, _DECLARED_FLOPS.findall(line)))})
        return Counter(cycles=sum(map(int, _CYCLES.findall(line)))) + _traffic(line, bodies)

    return of_computation(next(name for is_entry, name, _ in found if is_entry))


def _traffic(line: str, bodies: dict[str, list[str]]) -> Counter[str]:
    """Of a collective, or of those inside a fusion or a call that is handed to the SparseCore."""
    is_offloaded = "call-start(" in line
    fusion = "".join(_named(line, "called_computations|to_apply" if is_offloaded else "calls")[:1])
    inside = bodies[fusion] if fusion else [line]
    is_start = "-start(" in line or any("AsyncCollectiveStart" in one for one in inside)
    # An overlapped collective is repeated in each fusion that it runs beside, and in the one that ends it.
    is_repeat = fusion.startswith("async_collective_fusion") or "-done" in line.partition("=")[0]
    if is_repeat and not is_start:
        return Counter()
    found = [match for one in inside if (match := _COLLECTIVE.search(one))]
    size = sum(_bytes_received(match, fusion.startswith("all-reduce-scatter")) for match in found)
    kind = "overlapped" if is_start else "blocking"
    return Counter({kind: len(found), f"{kind} bytes": size})


def _bytes_received(collective: re.Match[str], is_scattered: bool) -> int:
    """By one device, when the data goes round a ring."""
    kind = collective["kind"]
    sizes = [
        math.prod(map(int, re.findall(r"\d+", array["sides"]))) * int(array["bits"] or 8) // 8
        for array in _ARRAY.finditer(collective["result"])
    ]
    lists_operand = collective["start"] and kind != "all-reduce"
    size = max(sizes) if lists_operand else sum(sizes)
    if kind == "collective-permute":
        return size
    devices = _group_size(collective.string)
    if kind == "reduce-scatter":  # its result is one device's part
        return size * (devices - 1)
    rounds = 2 if kind == "all-reduce" and not is_scattered else 1
    return rounds * size * (devices - 1) // devices


def _group_size(line: str) -> int:
    """Groups are listed, or given as a shape, or as axes of a mesh and parts of axes."""
    groups = line.partition("replica_groups=")[2]
    if groups.startswith("{"):
        return groups.partition("}")[0].count(",") + 1
    shape, _, rest = groups.partition("]")
    if groups.startswith("["):
        return int(shape.rpartition(",")[2])
    sizes, used = dict(re.findall(r"'(\w+)'=(\d+)", shape)), rest.partition("{")[2].partition("}")[0]
    return math.prod(
        int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", used)
    )


def _named(line: str, attribute: str) -> list[str]:
    """The computations that an instruction's attribute refers to."""
    values = re.findall(rf"\b(?:{attribute})=(\{{[^}}]*\}}|\S+)", line)
    return re.findall(r"%([\w.-]+)", " ".join(values))


def _trips(condition: str) -> int:
    """A counter is compared with a constant. The loop over a dispatch's updates has none, and counts once."""
    constants = dict(re.findall(r"%(\S+) = [su]32\[\]\S* constant\((\d+)\)", condition))
    compared = re.search(r"ROOT .* compare\(%\S+, %([\w.-]+)\)", condition)
    return int(constants.get(compared[1], 1)) if compared else 1

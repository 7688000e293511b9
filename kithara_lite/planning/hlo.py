"""Reads a compiled program's text (HLO): its traffic between devices, its loops, and a TPU's cycles."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any

_COMPUTATION = re.compile(
    r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}(?:, execution[^\n]*)?$", re.MULTILINE | re.DOTALL
)
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(?P<name>\S+) = (?P<result>.*?) (?P<kind>[a-z][a-z\d-]*)\(")
_CALLED = "to_apply|calls|branch_computations|\\w+e_computation"
_COLLECTIVE = re.compile(
    r"(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-start)?"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<sides>[\d,]*)\]")
_CYCLES = re.compile(r'"estimated_cycles":"(\d+)"')
_DECLARED_FLOPS = re.compile(r'"cost_estimate":\{[^}]*?"flops":"?(\d+)')
_GROUPED_MATMUL = re.compile(r"jit\(t?gmm\)")  # in an instruction's op_name
_WEIGHTS = frozenset({"weights"})


class Instruction:
    def __init__(self, found: re.Match[str]) -> None:
        self.text, self.name, self.result, self.kind = found.string, *found.group("name", "result", "kind")
        self.arguments = self.text[found.end() :].partition(")")[0]
        self.operands = re.findall(r"%([\w.-]+)", self.arguments)

    def computations(self, attribute: str) -> list[str]:
        """Those that an attribute, such as a loop's `body`, refers to."""
        values = re.findall(rf"\b(?:{attribute})=(\{{[^}}]*\}}|\S+)", self.text)
        return re.findall(r"%([\w.-]+)", " ".join(values))

    def bytes_received(self, is_scattered: bool = False) -> int:
        """By one device when the data goes round a ring, or 0 if this is no collective."""
        if not (found := _COLLECTIVE.fullmatch(self.kind)):
            return 0
        kind, is_start = found.groups()
        arrays = list(_ARRAY.finditer(self.result))
        if is_start and kind != "all-reduce":  # its tuple lists the operands first
            arrays = arrays[len(self.operands) : 2 * len(self.operands)]
        size = sum(
            math.prod(map(int, re.findall(r"\d+", array["sides"]))) * int(array["bits"] or 8) // 8
            for array in arrays
        )
        if kind == "collective-permute":
            return size
        devices = _group_size(self.text)
        if kind == "reduce-scatter":  # its result is one device's part
            return size * (devices - 1)
        rounds = 2 if kind == "all-reduce" and not is_scattered else 1
        return rounds * size * (devices - 1) // devices


class Program:
    """What one device runs. A loop of unknown length counts once, so the totals of a training program are
    those of one update, and the totals of a decoding program are those of one token."""

    def __init__(self, hlo: str) -> None:
        self.text, self.bodies = hlo, dict[str, list[Instruction]]()
        for is_entry, name, body in _COMPUTATION.findall(hlo):
            lines = re.split(r"\n(?=  )", body)  # a kernel's attributes may run over lines, unindented
            self.bodies[name] = [Instruction(found) for found in map(_INSTRUCTION.match, lines) if found]
            if is_entry:
                self._entry = name

    def total(self, measure: Callable[[Instruction], Counter]) -> Counter:
        """Add up `measure` over every instruction that runs. A conditional takes its costliest branch."""

        @cache
        def of_computation(name: str) -> Counter:
            totals: Counter = Counter()
            for one in self.bodies[name]:
                if one.kind == "while":
                    inside, trips = of_computation(one.computations("body")[0]), self.trips(one) or 1
                    totals.update({key: trips * count for key, count in inside.items()})
                elif one.kind in ("call", "conditional"):
                    branches = [of_computation(called) for called in one.computations(_CALLED)]
                    costliest: Counter = max(branches, key=Counter.total)
                    totals.update(costliest)
                else:
                    totals.update(measure(one))
            return +totals

        return of_computation(self._entry)

    def trips(self, loop: Instruction) -> int | None:
        """The GPU compiler notes a loop's length. Elsewhere a counter is compared with a constant."""
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.text):
            return int(known[1])
        condition = self.bodies[loop.computations("condition")[0]]
        test = _root(condition)
        constants = {one.name: one.arguments for one in condition if one.kind == "constant"}
        limit = constants.get(test.operands[1], "") if test.kind == "compare" else ""
        return int(limit) if limit.isdigit() else None

    @property
    def unknown_loops(self) -> int:
        """How many loops have a length that depends on the data. On a GPU, each turn waits for the host."""
        return sum(
            one.kind == "while" and self.trips(one) is None for body in self.bodies.values() for one in body
        )

    @cached_property
    def costs(self) -> Counter[str]:
        """The TPU compiler's "cycles", the FLOPs that kernels declare, and the number and bytes of the
        "blocking" and "overlapped" collectives. Kernels and collectives have no cycles."""

        def measure(one: Instruction) -> Counter[str]:
            if "tpu_custom_call" in one.text:
                kind = "product flops" if _GROUPED_MATMUL.search(one.text) else "kernel flops"
                return Counter({kind: sum(map(int, _DECLARED_FLOPS.findall(one.text)))})
            return Counter(cycles=sum(map(int, _CYCLES.findall(one.text)))) + self._traffic(one)

        return self.total(measure)

    @property
    def traffic_bytes(self) -> int:
        """What a device receives from the others."""
        return self.costs["blocking bytes"] + self.costs["overlapped bytes"]

    @cached_property
    def weight_traffic_bytes(self) -> int:
        """Of `traffic_bytes`, the collectives that carry something computed from the argument `weights`
        alone. Activations also depend on the tokens or the cache, so following the data tells them apart."""
        parameters = [one for one in self.bodies[self._entry] if one.kind == "parameter"]
        sources = {
            int(one.arguments): _WEIGHTS if 'op_name="weights' in one.text else frozenset({"data"})
            for one in parameters
        }
        if _WEIGHTS not in sources.values():
            raise ValueError("No parameter of this program is named weights.")
        _, carriers = self._follow(self._entry, tuple(sources[number] for number in sorted(sources)))
        totals = self.total(lambda one: self._traffic(one) if one.name in carriers else Counter())
        return totals["blocking bytes"] + totals["overlapped bytes"]

    def _traffic(self, one: Instruction) -> Counter[str]:
        """Of a collective, or of those inside a fusion or a call that is handed to the SparseCore."""
        is_offloaded = one.kind.endswith("call-start")
        fusion = "".join(one.computations("called_computations|to_apply" if is_offloaded else "calls")[:1])
        inside = self.bodies[fusion] if fusion else [one]
        is_start = one.kind.endswith("-start") or any("AsyncCollectiveStart" in part.text for part in inside)
        # An overlapped collective is repeated in each fusion that it runs beside, and in its last one.
        if (fusion.startswith("async_collective_fusion") or "-done" in one.name) and not is_start:
            return Counter()
        sizes = [part.bytes_received(fusion.startswith("all-reduce-scatter")) for part in inside]
        kind = "overlapped" if is_start else "blocking"
        return Counter({kind: sum(map(bool, sizes)), f"{kind} bytes": sum(sizes)})

    @cached_property
    def _follow(self) -> Callable[[str, tuple], tuple[Any, set[str]]]:
        """From the sources of a computation's arguments: those of its result, and the instructions in it
        that send weights. An array's sources are a set, and a tuple's are a tuple of its members'."""

        @cache
        def follow(name: str, arguments: tuple) -> tuple[Any, set[str]]:
            values, carriers = dict[str, Any](), set[str]()
            for one in self.bodies[name]:
                given = tuple(values[operand] for operand in one.operands)
                value, found = through(one, given, arguments)
                if found or (_COLLECTIVE.fullmatch(one.kind) and _WEIGHTS in given):
                    carriers |= {one.name, *found}
                values[one.name] = value
            return values[_root(self.bodies[name]).name], carriers

        def through(one: Instruction, given: tuple, arguments: tuple) -> tuple[Any, set[str]]:
            if one.kind == "while":
                carried = given[0]
                while True:  # until a turn adds no source
                    after, found = follow(one.computations("body")[0], (carried,))
                    if (merged := _merged([carried, after])) == carried:
                        return carried, found
                    carried = merged
            if one.kind == "conditional":
                names = one.computations(_CALLED)
                results = [follow(name, (own,)) for name, own in zip(names, given[1:], strict=True)]
                return _merged(value for value, _ in results), set().union(*(found for _, found in results))
            if one.kind in ("call", "fusion", "async-start") and (names := one.computations(_CALLED)):
                return follow(names[0], given)
            if one.kind == "parameter":
                return arguments[int(one.arguments)], set()
            if one.kind == "get-tuple-element" and isinstance(given[0], tuple):
                return given[0][int(re.findall(r"\), index=(\d+)", one.text)[0])], set()
            if one.kind in ("dynamic-slice", "opt-barrier", "copy") or one.kind.endswith("-done"):
                return given[0], set()  # a slice of a weight is a weight, whatever chose it
            return given if one.kind == "tuple" else _flattened(given), set()

        return follow


def _root(body: list[Instruction]) -> Instruction:
    return next(one for one in body if one.text.lstrip().startswith("ROOT"))


def _flattened(sources: Any) -> frozenset[str]:
    return frozenset().union(*map(_flattened, sources)) if isinstance(sources, tuple) else sources


def _merged(alternatives: Iterable[Any]) -> Any:
    values = tuple(alternatives)
    if all(isinstance(value, tuple) for value in values):
        return tuple(map(_merged, zip(*values, strict=True)))
    return _flattened(values)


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

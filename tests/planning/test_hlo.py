import pytest

from kithara_lite.planning.hardware import parse_slice
from kithara_lite.planning.hlo import Program
from kithara_lite.planning.timing import StepTime, compiled_time

TPU, UNKNOWN = parse_slice("v5e:2x2"), StepTime(0, 0, 0, 0)


def work(cycles):
    return f'%f = f32[8] fusion(%p), calls=%fused, backend_config={{"estimated_cycles":"{cycles}"}}'


PROGRAM = f"""HloModule step

%fused (p: f32[8]) -> f32[8] {{
  {work(9999)}
}}

%cheap (p: f32[8]) -> f32[8] {{
  {work(3)}
}}

%dear (p: f32[8]) -> f32[8] {{
  %kernel = f32[8] custom-call(%p), custom_call_target="tpu_custom_call", frontend_attributes={{metadata={{
"block": 512
}}}}, metadata={{}}
  {work(20)}
}}

%layer (p: (s32[], f32[8])) -> (s32[], f32[8]) {{
  {work(100)}
  %choice = f32[8] conditional(%i, %p, %p), branch_computations={{%cheap, %dear}}
}}

%more_layers (p: (s32[], f32[8])) -> pred[] {{
  %other = s32[]{{:T(128)}} constant(77)
  %depth = s32[]{{:T(128)}} constant(5)
  ROOT %less = pred[] compare(%i, %depth), direction=LT
}}

%update (p: (s32[], f32[8])) -> (s32[], f32[8]) {{
  %layers = (s32[], f32[8]) while(%p), condition=%more_layers, body=%layer
  %called = f32[8] call(%p), to_apply=%cheap
}}

%more_updates (p: (s32[], f32[8])) -> pred[] {{
  ROOT %less = pred[] compare(%i, %steps), direction=LT
}}

ENTRY %main (p: f32[8]) -> f32[8] {{
  {work(1000)}
  ROOT %updates = (s32[], f32[8]) while(%p), condition=%more_updates, body=%update
}}
"""


def test_loops_count_each_trip_and_a_conditional_its_dearest_branch():
    assert Program(PROGRAM).costs["cycles"] == 1000 + 5 * (100 + 20) + 3


def program(*lines):
    return Program(f"""%elsewhere (p: f32[8]) -> f32[8] {{
  %copied = f32[8] copy(%p)
}}, execution_thread="sparsecore"

%async_collective_fusion.1 (p: f32[8]) -> f32[80] {{
  %gathered = f32[80] all-gather(%p), replica_groups=[1,4]<=[4]
}}

%starts (p: f32[8]) -> f32[80] {{
  %gathered = f32[80] all-gather(%p), replica_groups=[1,4]<=[4]
  %start = f32[80] custom-call(%gathered), custom_call_target="AsyncCollectiveStart"
}}

%all-reduce-scatter.2 (p: f32[80]) -> f32[20] {{
  %summed = f32[80] all-reduce(%p), replica_groups=[1,4]<=[4], to_apply=%elsewhere
}}

ENTRY %main (p: f32[8]) -> f32[8] {{
{"".join(f"  %x = {line}{chr(10)}" for line in lines)}}}
""")


@pytest.mark.parametrize(
    ("line", "kind", "size"),
    [
        ("bf16[4,10]{1,0} all-gather(%p), replica_groups={{0,1,2,3},{4,5,6,7}}", "blocking", 60),
        ("(f32[10], pred[40]) all-reduce(%p, %q), replica_groups=[4,2]<=[8]", "blocking", 80),
        ("f32[10] reduce-scatter(%p), replica_groups=mesh['a'=4,'b'=4] {'a':(1)2,'b'}", "blocking", 280),
        ("(s8[10], s8[40]) all-gather-start(%p), replica_groups=[1,4]<=[4]", "overlapped", 30),
        ("(f32[10], f32[10], u32[]) collective-permute-start(%p)", "overlapped", 40),
        ("f32[20] fusion(%p), calls=%all-reduce-scatter.2", "blocking", 240),
        ("f32[80] fusion(%p), calls=%starts", "overlapped", 240),
        ("((), ()) custom-call-start(), called_computations={%async_collective_fusion.1}", "overlapped", 240),
    ],
)
def test_a_collective_counts_once_for_the_bytes_that_a_device_receives(line, kind, size):
    carried_on = "f32[80] fusion(%p), calls=%async_collective_fusion.1"
    assert program(line, carried_on).costs == {kind: 1, f"{kind} bytes": size}


def test_overlapped_traffic_costs_only_what_outlasts_the_work():
    kernel = 'f32[8] custom-call(%p), custom_call_target="tpu_custom_call", '
    kernel += 'backend_config={"cost_estimate":{"flops":"197000000000000"}}'
    work = 'f32[8] copy(%p), backend_config={"estimated_cycles":"3000000000"}'
    waited = "s8[2,90000000000] all-gather(%p), replica_groups=[2,2]<=[4]"
    beside = "(s8[90000000000], s8[90000000000]) collective-permute-start(%p)"
    for sent, seconds in ((2, 4), (5, 6)):  # a second each, on the two links of a corner chip
        time = compiled_time(program(kernel, work, waited, *[beside] * sent), TPU, UNKNOWN)
        assert (time.compute, time.attention, time.seconds) == pytest.approx((2, 1, seconds), abs=1e-3)
    grouped = kernel + ', metadata={op_name="jit(dispatch)/jit(gmm)/pallas_call"}'
    time = compiled_time(program(kernel, grouped, work), TPU, UNKNOWN)
    assert (time.compute, time.attention) == pytest.approx((3, 1))


GATHERING = """HloModule decode

%more (p: (s32[], f32[3,4], f32[4])) -> pred[] {
  %p = (s32[], f32[3,4], f32[4]) parameter(0)
  ROOT %less = pred[] fusion(%p), calls=%elsewhere
}

%layer (p: (s32[], f32[3,4], f32[4])) -> (s32[], f32[3,4], f32[4]) {
  %p = (s32[], f32[3,4], f32[4]) parameter(0)
  %i = s32[] get-tuple-element(%p), index=0
  %stack = f32[3,4] get-tuple-element(%p), index=1
  %x = f32[4] get-tuple-element(%p), index=2
  %matrix = f32[4] dynamic-slice(%stack, %i)
  %whole = f32[8] all-gather(%matrix), replica_groups=[1,2]<=[2]
  %product = f32[4] dot(%whole, %x)
  %sum = f32[4] all-reduce(%product), replica_groups=[1,2]<=[2]
  ROOT %next = (s32[], f32[3,4], f32[4]) tuple(%i, %stack, %sum)
}

ENTRY %main (w: f32[3,4], x: f32[4], i: s32[]) -> f32[4] {
  %w = f32[3,4] parameter(0), metadata={op_name="weights['up']"}
  %state = f32[4] parameter(1), metadata={op_name="state"}
  %first = s32[] parameter(2), metadata={op_name="steps"}
  %start = (s32[], f32[3,4], f32[4]) tuple(%first, %w, %state)
  ROOT %loop = (s32[], f32[3,4], f32[4]) while(%start), condition=%more, body=%layer, TRIPS
}
"""


@pytest.mark.parametrize(("note", "trips"), [('backend_config={"known_trip_count":{"n":"3"}}', 3), ("", 1)])
def test_weights_are_told_from_activations_by_where_they_come_from(note, trips):
    found = Program(GATHERING.replace("TRIPS", note))
    assert (found.traffic_bytes, found.weight_traffic_bytes) == (trips * 32, trips * 16)
    assert found.unknown_loops == (not note)

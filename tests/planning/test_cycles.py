from kithara_lite.planning.cycles import total_cycles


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
    assert total_cycles(PROGRAM) == 1000 + 5 * (100 + 20) + 3

import pytest

from benchmarks import hardware_tables, tpu_compiler
from kithara_lite.planning.timing import StepTime


def test_the_hardware_page_is_current():
    page = hardware_tables.PAGE.read_text(encoding="utf-8")
    assert page == hardware_tables.current_page(), "run: python -m benchmarks.hardware_tables"
    assert "| Llama 3.1 405B | full |" in page


@pytest.mark.parametrize(("name", "result"), tpu_compiler.stored_results().items(), ids=lambda x: str(x)[:20])
def test_the_estimate_is_near_the_stored_compiler_results(name, result):
    estimate = tpu_compiler.estimate_beside(name, result)
    assert estimate["peak_bytes_per_chip"] == pytest.approx(result["peak_bytes"], rel=0.15)
    assert estimate["fits"] == result["fits"]
    if parts := result.get("step_parts"):
        assert estimate["step_seconds"] == pytest.approx(StepTime(**parts).seconds, rel=0.25)

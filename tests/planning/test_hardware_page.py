import pytest

from benchmarks import gpu_compiler, hardware_tables


def test_the_hardware_page_is_current():
    page = hardware_tables.PAGE.read_text(encoding="utf-8")
    assert page == hardware_tables.current_page(), "run: python -m benchmarks.hardware_tables"
    assert "| Llama 3.1 405B | full |" in page


@pytest.mark.parametrize("name", gpu_compiler.CASES)
def test_every_case_has_a_stored_result_that_meets_its_bars_beside_todays_estimate(name):
    assert gpu_compiler.missed_bars(name, gpu_compiler.stored_results()[name]) == []

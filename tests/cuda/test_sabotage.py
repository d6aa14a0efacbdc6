"""The suite can fail: it goes red when the simulator makes the handoff act as a broken one does.

The tests chosen judge by values alone, so they would catch the same faults on a GPU.
"""

import os
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.cuda.processes import run_python

pytestmark = [pytest.mark.cuda, pytest.mark.simulator]

GRADCHECK = "test_gradcheck.py::test_float64[muladd]"
SIDE_STREAM = "test_gradcheck.py::test_on_a_side_stream[muladd]"
SLOW_PRODUCER = "test_handoff.py::test_waits_for_a_slow_producer_on_a_side_stream[muladd]"
GRAPH = "test_graphs.py::test_forward[muladd]"
OFFSET = "test_handoff.py::test_inputs_with_a_storage_offset[muladd]"
WITNESSES = [GRADCHECK, SIDE_STREAM, SLOW_PRODUCER, GRAPH, OFFSET]


@pytest.mark.parametrize(
    ("sabotage", "expected_failures"),
    [
        pytest.param("", [], id="none"),
        pytest.param("null_stream", [SIDE_STREAM, SLOW_PRODUCER, GRAPH], id="null_stream"),
        pytest.param("own_context", WITNESSES, id="own_context"),
        pytest.param("dropped_offset", [OFFSET], id="dropped_offset"),
    ],
)
def test_the_right_tests_fail(sabotage: str, expected_failures: list[str], tmp_path: Path) -> None:
    report = tmp_path / "report.xml"
    child = run_python(
        *("-m", "pytest", "-p", "no:cacheprovider", "--tb=line", f"--junitxml={report}"),
        *(f"tests/cuda/{witness}" for witness in WITNESSES),
        environment={**os.environ, "HALIDE_TORCH_SABOTAGE": sabotage},
    )
    results = ElementTree.parse(report).findall(".//testcase")
    assert {result.get("name") for result in results if result.find("skipped") is None} == {
        witness.partition("::")[2] for witness in WITNESSES
    }, child.stdout
    assert {result.get("name") for result in results if result.find("failure") is not None} == {
        witness.partition("::")[2] for witness in expected_failures
    }, child.stdout

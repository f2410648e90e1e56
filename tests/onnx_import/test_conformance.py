from tests.onnx_import.conformance import all_cases, survey


def test_each_node_case_passes_or_is_refused():
    verdicts = survey(all_cases(), "numpy")
    assert verdicts["wrong"] == {}
    assert verdicts["crashed"] == {}
    # Three quarters, since the number of cases grows with the onnx package.
    assert len(verdicts["passed"]) >= max(900, 0.75 * len(all_cases()))


def test_a_sample_of_node_cases_in_generated_code():
    verdicts = survey(all_cases()[::60], "native")
    assert verdicts["wrong"] | verdicts["crashed"] == {}
    assert len(verdicts["passed"]) > len(verdicts["refused"])

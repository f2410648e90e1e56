from pathlib import Path

from tests.onnx_import.conformance import all_cases, survey

# Of the cases of onnx 1.24, which are this many.
REFUSED, CASES = set(Path(__file__).with_name("refused_cases.txt").read_text().split()), 2228


def test_each_node_case_passes_unless_it_is_listed_as_refused():
    verdicts = survey(all_cases(), "numpy")
    assert verdicts["wrong"] == {}
    assert verdicts["crashed"] == {}
    assert REFUSED & {*verdicts["passed"], *verdicts["drawn"]} == set()
    unlisted = {name: why for name, why in verdicts["refused"].items() if name not in REFUSED}
    added_by_a_later_onnx = max(len(all_cases()) - CASES, 0)
    assert len(unlisted) <= added_by_a_later_onnx, unlisted


def test_a_sample_of_node_cases_in_generated_code():
    verdicts = survey(all_cases()[::60], "native")
    assert verdicts["wrong"] | verdicts["crashed"] == {}
    assert len(verdicts["passed"]) > len(verdicts["refused"])

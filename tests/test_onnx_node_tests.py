"""ONNX's own node tests, with default settings.

The cases are built when the first test runs, which takes seconds, so a test is a share of them.
"""

import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from onnx import ModelProto

import onnx2gpu
from tests.node_cases import all_cases, feed_of, is_core, run_case, uses_containers
from tests.oracle import onnx_runtime, slow_except

SHARES = 32
LEAST_PASS_RATE = 0.93
FAILURES = tomllib.loads(Path(__file__).with_name("node_failures.toml").read_text())["failure"]


def core_cases():
    return [case for case in all_cases() if is_core(case)]


def listed_failure(case):
    return next((entry for entry in FAILURES if re.fullmatch(entry["cases"], case.name)), None)


def check(case):
    """A case passes, or else fails in the way that the list says."""
    failure = listed_failure(case)
    if failure is None:
        run_case(case)
    elif "refused" in failure:
        with pytest.raises(onnx2gpu.UnsupportedError, match=re.escape(failure["refused"])):
            run_case(case)
    else:
        model = ModelProto.FromString(case.model.SerializeToString())
        model.ir_version = min(model.ir_version, 10)  # ONNX Runtime lags behind onnx
        feed = feed_of(case, case.data_sets[0][0])
        outputs = onnx2gpu.Session(model).run(None, feed)
        for got, want in zip(outputs, onnx_runtime(model, feed), strict=True):
            np.testing.assert_allclose(got, want, rtol=0, atol=failure["atol"], strict=True)


def check_all(cases):
    assert cases
    problems = []
    for case in cases:
        try:
            check(case)
        except (Exception, pytest.fail.Exception) as error:
            problems.append(f"{case.name}: {error!r}")
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize("share", slow_except([0, 16], range(SHARES)))
def test_core_cases(share):
    check_all(core_cases()[share::SHARES])


def test_sequence_and_optional_cases():
    check_all([case for case in all_cases() if uses_containers(case)])


def test_the_list_of_failures_is_short_and_current():
    listed = [listed_failure(case) for case in core_cases()]
    assert listed.count(None) >= LEAST_PASS_RATE * len(listed)
    assert [entry["cases"] for entry in FAILURES if entry not in listed] == []

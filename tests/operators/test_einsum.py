from functools import partial

import numpy as np
import pytest

from tests.oracle import check, check_refused, formula, node, normal, uniform

EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "ij,jk,kl->li": [(3, 4), (4, 5), (5, 2)],
    "ab,cd,bc": [(2, 3), (4, 5), (3, 4)],
    "...ij, ...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...j->j...": [(2, 3, 4, 5)],
    "iij,jkk->ik": [(3, 3, 4), (4, 2, 2)],
    "ii": [(4, 4)],
    "bA": [(2, 3)],
    "i,j->ij": [(3,), (4,)],
    "ij,ij->i": [(3, 1), (3, 4)],
    ",i->": [(), (5,)],
    "ij,jk": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_equation(equation):
    operands = [normal(*shape) for shape in EQUATIONS[equation]]
    oracle = formula(partial(np.einsum, equation))
    check(node("Einsum", *operands, equation=equation), oracle=oracle)


def test_open_lengths_and_integers():
    a, b = (uniform(-99, 99, "n", "k", width, dtype=np.int32) for width in (3, 4))
    sizes = [{"n": 1, "k": 1}, {"n": 2, "k": 5}, {"n": 3, "k": 1}]
    check(node("Einsum", a, b, equation="nki,nkj->nij"), sizes=sizes)


@pytest.mark.parametrize("equation", ["i,j", "ijk", "ij->k", "ij->ii", "i.j", "ii"])
def test_a_bad_equation_is_refused(equation):
    check_refused(node("Einsum", normal(2, 3), equation=equation), "equation|term|label|broadcast")


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 6, 6), (0, 2, 2)])
def test_determinant(shape):
    check(node("Det", normal(*shape)), oracle=formula(np.linalg.det))


def test_determinant_with_zero_pivots():
    matrices = np.float32([np.eye(3)[[2, 0, 1]], np.eye(3)[[0, 2, 1]], [[0, 1, 2]] * 3])
    check(node("Det", matrices), oracle=formula(np.linalg.det))

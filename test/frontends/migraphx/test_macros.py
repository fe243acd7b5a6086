import math

import numpy as np
import pytest

import nibble
from nibble import macro
from support.building import add, copies, run, started

F = np.float32
A, B = F([[1, -2, 3], [4, 5, -6]]), F([[2, 0, 1], [1, 1, 1]])
GELU = A * (1 + np.vectorize(math.erf)(A / 2**0.5)) / 2
PAIR = F([[[[1, 2], [1, 2]]]])

CASES = [
    ("gemm", {"transB": True, "alpha": 2.0, "beta": 0.5}, [A, B, F([2, 4])], 2 * A @ B.T + [1, 2]),
    ("dot", {}, [A, B[0]], A @ B[0]),
    ("einsum", {"equation": "ij,ij->"}, [A, B], [8]),
    ("convolution", {"paddings": [1]}, [A[None, :1], F([[[1, 1, 1]]]), F([10])], [[[9, 12, 11]]]),
    ("convolution", {"auto_pad": "SAME_LOWER"}, [A[None, :1], F([[[1, 1]]])], [[[1, -1, 1]]]),
    ("convolution_integer", {}, [np.uint8([[[3, 5]]]), np.int8([[[2]]]), np.uint8([1])], [[[4, 8]]]),
    ("batchnorm", {"epsilon": 3.0}, [A, B[0], B[1], B[0], B[1]], (A - B[0]) / 2 * B[0] + 1),
    ("mean_variance_normalization", {"axes": [0]}, [A], [[-1, -1, 1], [1, 1, -1]]),
    ("celu", {"alpha": 2.0}, [A], np.where(A > 0, A, 2 * np.expm1(A / 2))),
    ("gelu_erf", {}, [A], GELU),
    ("gelu_tanh", {}, [A], A * (1 + np.tanh((2 / np.pi) ** 0.5 * (A + 0.044715 * A**3))) / 2),
    ("gelu_quick", {"alpha": 1.702}, [A], A / (1 + np.exp(-1.702 * A))),
    ("gelu_split", {}, [np.hstack([B, A])], B * GELU),
    ("quantizelinear", {"axis": 0, "output_type": "int8"}, [A, F([1, 2])], [[1, -2, 3], [2, 2, -3]]),
    ("dequantizelinear", {}, [np.int8(A), F([1, 2, 3])], A * [1, 2, 3]),
    ("tile", {"repeats": [2, 1]}, [A], np.vstack([A, A])),
    ("clip", {}, [A, F([0]), F([3])], A.clip(0, 3)),
    ("sub", {}, [F([1, 2, 3]), np.int32(A)], [1, 2, 3] - A),
    ("sub", {"broadcasted_axis": 0}, [A, F([1, 2])], A - [[1], [2]]),
    ("rotary_embedding", {}, [PAIR, np.int32([1]), F([[1], [0], [-1]]), F([[0], [1], [0]])], [[[[-2, 1], [-1, -2]]]]),
]


@pytest.mark.parametrize(("name", "options", "arrays", "wanted"), CASES, ids=[case[0] for case in CASES])
def test_a_macro_has_its_meaning(tmp_path, name, options, arrays, wanted):
    program, main, x = started(x=arrays[0])
    main.add_return(main.add_macro(macro(name, **options), [x, *map(main.add_literal, arrays[1:])]))
    for copy in [*copies(program, tmp_path), program]:
        [got] = run(copy, x=arrays[0])
        assert got.shape == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_macro_shows_only_the_options_that_it_was_given():
    assert (macro("gemm").options(), macro("gemm", transA=True).options()) == ({}, {"transA": True})
    with pytest.raises(nibble.Error, match=r"unknown macro 'gem'; the macros are add, batchnorm"):
        macro("gem")


def test_a_macro_is_inserted_before_an_instruction():
    _, main, x = started(x=A)
    last = add(main, "neg", x)
    [product] = main.insert_macro(last, macro("gemm", transB=True), [x, x], debug_symbols=["square"])
    assert [instruction.name() for instruction in main] == ["@param", "transpose", "dot", "neg"]
    assert (product.get_debug_symbols(), x.get_debug_symbols()) == ({"square"}, set())
    with pytest.raises(nibble.Error, match="cannot be inserted before one of its inputs"):
        main.insert_macro(product, macro("gelu_erf"), [last])

"""Products with an activation, and NHWC operators: against ONNX Runtime, or its unfused nodes if it has no kernel."""

import numpy as np
import pytest

import nibble
from support.onnx_graphs import assert_agrees, run, run_onnxruntime
from support.onnx_nodes import codes, contrib, node, normal

X, FILTERS, BIAS = normal(2, 4, 5, 6), normal(6, 4, 3, 2), normal(6)


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)


def by_onnxruntime(*operands, **options):
    return run_onnxruntime(*node(*operands, **options))[0]


@pytest.mark.parametrize("residual", [None, normal(2, 6, 3, 5)])
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        (None, None),
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("HardSwish", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.1, 0.4]),
    ],
)
def test_fused_conv(activation, parameters, residual):
    operands = (X, FILTERS, BIAS) if residual is None else (X, FILTERS, None, residual)
    assert_agrees(*contrib("FusedConv", *operands, activation=activation, activation_params=parameters))


@pytest.mark.parametrize(
    ("x", "filters", "options"),
    [
        (X, normal(6, 2, 3, 2), {"group": 2, "pads": [1, 0, 0, 1], "dilations": [1, 2], "kernel_shape": [3, 2]}),
        (X, FILTERS, {"auto_pad": "SAME_LOWER", "strides": [2, 1]}),
        (normal(2, 4, 7), normal(6, 4, 3), {}),
        (normal(1, 2, 4, 4, 4), normal(6, 2, 2, 2, 2), {}),
    ],
)
def test_fused_conv_geometry(x, filters, options):
    assert_agrees(*contrib("FusedConv", x, filters, BIAS, activation="Relu", **options), "cpu")


@pytest.mark.parametrize(
    ("activation", "parameters", "op_type", "options"),
    [
        ("Silu", None, "QuickGelu", {"alpha": 1.0, "domain": "com.microsoft"}),
        ("QuickGelu", [1.5], "QuickGelu", {"alpha": 1.5, "domain": "com.microsoft"}),
        ("Gelu", None, "Gelu", {}),
        ("Gelu", [1.0], "Gelu", {"approximate": "tanh"}),
        ("FastGelu", None, "Gelu", {"approximate": "tanh"}),
        ("Elu", [0.5], "Elu", {"alpha": 0.5}),
        ("ThresholdedRelu", [0.5], "ThresholdedRelu", {"alpha": 0.5}),
        ("Erf", None, "Erf", {}),
    ],
)
def test_activations_that_other_providers_fuse(activation, parameters, op_type, options):
    [got] = run(*contrib("FusedConv", X, FILTERS, activation=activation, activation_params=parameters))
    assert_close(got, by_onnxruntime(op_type, by_onnxruntime("Conv", X, FILTERS), **options))


def test_a_float16_clip_with_one_limit():
    """The optimiser writes the largest f32 for the other."""
    x, limits = np.float16([[[-3, 60000]]]), [0, float(np.finfo(np.float32).max)]
    [y] = run(*contrib("FusedConv", x, np.float16([[[1]]]), activation="Clip", activation_params=limits))
    np.testing.assert_array_equal(y, np.float16([[[0, 60000]]]), strict=True)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, ()) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, ("alpha",)) for name in ("LeakyRelu", "Elu", "Celu", "ThresholdedRelu")),
        *((name, ("alpha", "beta")) for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", ("alpha", "gamma")),
    ],
)
def test_fused_gemm(activation, parameters):
    options = {f"activation_{name}": number for name, number in zip(parameters, (0.3, 0.7), strict=False)}
    options |= {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    assert_agrees(*contrib("FusedGemm", normal(4, 3), normal(5, 4), normal(5), activation=activation, **options))


@pytest.mark.parametrize(
    ("activation", "options"), [("Softmax", {}), ("Softmax", {"axis": 1}), ("LeakyRelu", {"alpha": 0.3})]
)
def test_fused_matmul_activation(activation, options):
    operands, arrangement = (normal(2, 3, 4), normal(2, 5, 4)), {"transB": 1, "alpha": 0.5}
    [product] = run_onnxruntime(*contrib("FusedMatMul", *operands, **arrangement))
    named = {f"activation_{name}": value for name, value in options.items()}
    [got] = run(*contrib("FusedMatMulActivation", *operands, activation=activation, **arrangement, **named))
    assert_close(got, by_onnxruntime(activation, product, **options))


def test_gemm_fast_gelu():
    x, weights = normal(2, 3, 4), normal(4, 6)
    assert_close(
        run(*contrib("GemmFastGelu", x, weights, BIAS)), run_onnxruntime(*contrib("FastGelu", x @ weights, BIAS))
    )


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("FusedConv", X, FILTERS, activation="Cosine"), "activation='Cosine' is not supported"),
        (
            contrib("FusedConv", X, FILTERS, activation="Clip", activation_params=[0.0]),
            "needs 2 activation_params, not 1",
        ),
        (contrib("FusedConv", X, FILTERS, activation="LeakyRelu"), "needs 1 activation_params, not 0"),
        (contrib("FusedGemm", normal(2, 2), normal(2, 2), activation="Clip"), "Clip needs its limits"),
    ],
)
def test_bad_activations(case, message):
    with pytest.raises(nibble.Error, match=message):
        run(*case)


def nhwc(x):
    return np.moveaxis(x, 1, -1)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "options",
    [{"pads": [1, 0, 1, 1]}, {"strides": [2, 2], "ceil_mode": 1}, {"dilations": [2, 1]}, {"auto_pad": "SAME_LOWER"}],
)
def test_nhwc_max_pool(options, dtype):
    assert_agrees(*contrib("NhwcMaxPool", codes(dtype, 2, 6, 7, 3), kernel_shape=[3, 2], **options))


def test_nhwc_fused_conv():
    residual = normal(2, 6, 3, 5)
    [wanted] = run_onnxruntime(*contrib("FusedConv", X, FILTERS, BIAS, residual, activation="Relu"))
    assert_close(
        *run(*contrib("NhwcFusedConv", nhwc(X), FILTERS, BIAS, nhwc(residual), activation="Relu")), nhwc(wanted)
    )


@pytest.mark.parametrize(
    ("op_type", "weights", "options"),
    [
        ("AveragePool", (), {"kernel_shape": [2, 3], "pads": [1, 1, 0, 0]}),
        ("BatchNormalization", tuple(np.abs(normal(4, 4))), {}),
        ("Conv", (FILTERS, BIAS), {"strides": [2, 1]}),
        ("ConvTranspose", (normal(4, 3, 2, 2),), {"strides": [2, 1]}),
        ("DepthToSpace", (), {"blocksize": 2}),
        ("GlobalAveragePool", (), {}),
        ("GlobalLpPool", (), {"p": 3}),
        ("GlobalMaxPool", (), {}),
        ("InstanceNormalization", tuple(normal(2, 4)), {}),
        ("LRN", (), {"size": 3}),
        ("LpPool", (), {"kernel_shape": [2, 3]}),
        ("MaxPool", (), {"kernel_shape": [2, 3]}),
        ("SpaceToDepth", (), {"blocksize": 2}),
    ],
)
def test_the_nhwc_domain(op_type, weights, options):
    x = normal(2, 4, 6, 8)
    [got] = run(*node(op_type, nhwc(x), *weights, domain="com.ms.internal.nhwc", **options))
    assert_close(got, nhwc(by_onnxruntime(op_type, x, *weights, **options)))

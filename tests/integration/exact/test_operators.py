"""Compares each replaced operator with torch's float64 result."""

from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map

from samebits._reproduce.exact import functions, sums
from samebits._reproduce.exact.mode import ExactMode
from samebits._reproduce.exact.operators import REPLACEMENTS, InexactOperationError, aten
from tests.support.unfused import disable_fusion

seeds = st.integers(0, 2**31)


class TensorRng:
    """Samples tensors with irregular shapes, layouts and magnitudes. Method names follow `numpy.random.Generator`."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)
        self.rows, self.columns, self.dim = (1 + self.integers(40), 2 + self.integers(90), self.integers(2))

    def integers(self, end, *shape):
        values = torch.randint(end, shape, generator=self.generator)
        return values if shape else int(values)

    def normal(self, *shape, scale=3.0):
        shape = shape or (self.rows, self.columns)
        match self.integers(3) if len(shape) > 1 else 0:
            case 0:
                return torch.randn(shape, generator=self.generator) * scale
            case 1:
                return torch.randn((*shape[:-2], shape[-1], shape[-2]), generator=self.generator).mT * scale
        return (torch.randn((*shape[:-1], 2 * shape[-1]), generator=self.generator) * scale)[..., ::2]

    def lognormal(self):
        return self.normal().exp()

    def distinct_indices(self):
        return self.normal().argsort(1)[:, :2]


CASES = {
    aten.add.Tensor: lambda rng: ((rng.normal(), rng.normal()), {"alpha": 0.3}),
    aten.add.Scalar: lambda rng: (rng.normal(), 0.7, 0.3),
    aten.add_.Tensor: lambda rng: ((rng.normal(), rng.normal()), {"alpha": 0.3}),
    aten.sub.Tensor: lambda rng: ((rng.normal(), rng.normal()), {"alpha": 0.3}),
    aten.rsub.Scalar: lambda rng: (rng.normal(), 0.7, 0.3),
    aten.lerp_.Scalar: lambda rng: (rng.normal(), rng.normal(), 0.1),
    aten.addcmul_.default: lambda rng: ((rng.normal(), rng.normal(), rng.normal()), {"value": 0.3}),
    aten.addcdiv_.default: lambda rng: ((rng.normal(), rng.normal(), rng.lognormal()), {"value": 0.3}),
    aten.div.Tensor: lambda rng: (rng.normal(), rng.lognormal()),
    aten.div.Scalar: lambda rng: (rng.normal(), 3),
    aten.div_.Tensor: lambda rng: (rng.normal(), rng.lognormal()),
    aten.sum.default: lambda rng: (rng.normal(),),
    aten.sum.dim_IntList: lambda rng: (
        rng.normal(3, rng.rows, rng.columns),
        [[1], [-1], [0, 2]][rng.integers(3)],
        bool(rng.dim),
    ),
    aten.mean.default: lambda rng: (rng.normal(),),
    aten.mean.dim: lambda rng: (rng.normal(), [rng.dim], True),
    aten.mm.default: lambda rng: (
        rng.normal(rng.rows, inner := 1 + rng.integers(5000)),
        rng.normal(inner, rng.columns),
    ),
    aten.bmm.default: lambda rng: (rng.normal(3, rng.rows, 37), rng.normal(3, 37, rng.columns)),
    aten.addmm.default: lambda rng: (
        (rng.normal(rng.columns), rng.normal(rng.rows, 9), rng.normal(9, rng.columns)),
        {"beta": 2},
    ),
    aten.embedding_dense_backward.default: lambda rng: (
        rng.normal(),
        rng.integers(7, rng.rows),
        9,
        rng.integers(3) - 1,
        False,
    ),
    aten.sqrt.default: lambda rng: (rng.lognormal(),),
    aten.rsqrt.default: lambda rng: (rng.lognormal(),),
    aten.pow.Tensor_Scalar: lambda rng: (rng.lognormal(), [0, 1, 2, 3, -0.5, -1.5, 0.3][rng.integers(7)]),
    aten.pow.Scalar: lambda rng: (10_000.0, rng.normal(scale=0.5)),
    aten.exp.default: lambda rng: (rng.normal(scale=15),),
    aten.log.default: lambda rng: (rng.normal(scale=15).exp(),),
    aten.sin.default: lambda rng: (rng.normal(scale=1e5),),
    aten.cos.default: lambda rng: (rng.normal(scale=1e5),),
    aten.tanh.default: lambda rng: (rng.normal() * rng.lognormal(),),
    aten.sigmoid.default: lambda rng: (rng.normal(scale=10),),
    aten.silu.default: lambda rng: (rng.normal(scale=10),),
    aten.tanh_backward.default: lambda rng: (rng.normal(), rng.normal().tanh()),
    aten.sigmoid_backward.default: lambda rng: (rng.normal(), rng.normal().sigmoid()),
    aten.silu_backward.default: lambda rng: (rng.normal(), rng.normal()),
    aten._softmax.default: lambda rng: (rng.normal(), rng.dim, False),
    aten._log_softmax.default: lambda rng: (rng.normal(), rng.dim, False),
    aten._softmax_backward_data.default: lambda rng: (
        rng.normal(),
        rng.normal().softmax(rng.dim),
        rng.dim,
        torch.float32,
    ),
    aten._log_softmax_backward_data.default: lambda rng: (
        rng.normal(),
        rng.normal().log_softmax(rng.dim),
        rng.dim,
        torch.float32,
    ),
    aten.nll_loss_forward.default: lambda rng: (
        rng.normal(),
        rng.integers(2, rng.rows),
        None,
        1 + rng.integers(2),
        -100,
    ),
    aten.amax.default: lambda rng: (rng.normal(), [rng.dim]),
    aten.clamp.default: lambda rng: (rng.normal(), -1.0, 2.0),
    aten.topk.default: lambda rng: (rng.normal(), 1 + rng.integers(rng.columns)),
    aten.index_put_.default: lambda rng: (rng.normal(), [rng.normal() > 0], rng.normal(1)),
    aten.scatter_.src: lambda rng: (rng.normal(), 1, rng.distinct_indices(), rng.normal(rng.rows, 2)),
    aten.scatter_.value: lambda rng: (rng.normal(), 1, rng.distinct_indices(), 0.5),
}
# These have a bounded relative error. The error of a sum is bounded relative to its largest result.
RELATIVE_ERROR_OPERATORS = {
    aten.sqrt,
    aten.rsqrt,
    aten.pow,
    aten.exp,
    aten.log,
    aten.tanh,
    aten.sigmoid,
    aten.silu,
    aten.div,
}


def sample_arguments(operator, seed):
    case = CASES[operator](TensorRng(seed))
    return case if isinstance(case[-1], dict) else (case, {})


def to_float64(value):
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if value is torch.float32 else value


def to_bytes(results):
    return [tensor.contiguous().numpy().tobytes() for tensor in tree_leaves(results)]


@pytest.mark.parametrize("operator", REPLACEMENTS, ids=str)
@settings(max_examples=25)
@given(seed=seeds)
def test_replacement_has_float32_accuracy_and_fusion_is_bit_identical(operator, seed):
    arguments, options = sample_arguments(operator, seed)
    expected = operator(*tree_map(to_float64, arguments), **options)
    eager_arguments, _ = sample_arguments(operator, seed)
    with ExactMode():
        fused_results = operator(*arguments, **options)
        with disable_fusion():
            eager_results = operator(*eager_arguments, **options)
    assert to_bytes(eager_results) == to_bytes(fused_results)
    for actual, reference in zip(tree_leaves(fused_results), tree_leaves(expected), strict=True):
        assert actual.dtype == (torch.float32 if reference.is_floating_point() else reference.dtype)
        size = (
            reference.abs() if operator.overloadpacket in RELATIVE_ERROR_OPERATORS else reference.abs().max().clamp(10)
        )
        assert actual.shape == reference.shape and ((actual - reference).abs() <= 4e-7 * size).all()


@given(seeds)
def test_grid_product_is_exact_in_any_order(seed):
    rng = TensorRng(seed)
    length = 1 + rng.integers(300)
    # The product of a row with itself is closest to the bound on a partial sum.
    rows = sums.round_to_grid(rng.normal(2, length) * rng.normal(2, length, scale=rng.integers(9)).exp(), -1)
    reference = [
        [sum(Fraction(a) * Fraction(b) for a, b in zip(x, y, strict=True)) for y in rows.tolist()]
        for x in rows.tolist()
    ]
    shuffled = rows[:, torch.randperm(length, generator=rng.generator)]
    assert (rows @ rows.T).tolist() == (shuffled @ shuffled.T).tolist() == reference


@given(seeds)
def test_sqrt_and_bfloat16_are_correctly_rounded(seed):
    x = torch.randint(0x7F000000, (500,), generator=TensorRng(seed).generator, dtype=torch.int32).view(torch.float32)
    assert functions.sqrt(x).numpy().tobytes() == (x.numpy() ** 0.5).tobytes()
    assert torch.equal(functions.to_bfloat16(-x), (-x).bfloat16().view(torch.int16))


@pytest.mark.parametrize("name", ["exp", "log", "tanh", "sigmoid"])
def test_functions_match_torch_on_special_values(name):
    x = torch.tensor([0.0, -0.0, -1.0, 200.0, -200.0, torch.inf, -torch.inf, torch.nan, 1e-42])
    torch.testing.assert_close(getattr(functions, name)(x), getattr(x, name)(), equal_nan=True)


def test_top_k_breaks_ties_by_lower_index():
    x = torch.zeros(3, 500)
    x[:, 400], x[1, 7], x[2, [9, 300]] = 2, 2, 1
    with ExactMode():
        indices = x.topk(3).indices
    assert indices.tolist() == [[400, 0, 1], [7, 400, 0], [400, 9, 300]]


@pytest.mark.parametrize(
    ("operation", "operator_name"),
    [
        (lambda x: x.cumsum(0), "aten.cumsum"),
        (lambda x: x.norm(), "aten.linalg_vector_norm"),
        (lambda x: torch.randn(3), "aten.randn"),
        (lambda x: torch.nn.functional.gelu(x), "aten.gelu"),
        (lambda x: torch.maximum(x, x), "aten.maximum"),
        (lambda x: x.bfloat16() * 2, "torch.bfloat16"),
        (lambda x: x.double() @ x.double(), "torch.float64"),
        (lambda x: x.long().exp(), "aten.exp"),
        (lambda x: torch.arange(0, 1, 0.1), "arange"),
        (lambda x: (-x) ** 0.3, "aten.pow"),
        (lambda x: x.index_put_((torch.zeros(2, dtype=torch.long),), x.clone()), "aten.index_put_"),
        (lambda x: x.scatter_(1, torch.zeros(2, 2, dtype=torch.long), x.clone()), "aten.scatter_"),
    ],
)
def test_inexact_operation_raises(operation, operator_name):
    with ExactMode(), pytest.raises(InexactOperationError, match=operator_name):
        operation(torch.ones(2, 2))

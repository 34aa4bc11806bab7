import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits._reproduce.exact.attention import compute_attention
from tests.support.unfused import disable_fusion


def compute_output_and_gradients(attend, tensors, output_gradient):
    tensors = [tensor.clone().requires_grad_() for tensor in tensors]
    output = attend(*tensors)
    return [output.detach(), *torch.autograd.grad(output, tensors, output_gradient.to(output.dtype))]


@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(0, 70), st.none() | st.integers(1, 100), st.sampled_from([1, 3]))
def test_attention_and_gradients_match_float64(queries, past, window, group):
    generator = torch.Generator().manual_seed(queries)
    shapes = [(2, 2 * group, queries, 8), *[(2, 2, past + queries, 8)] * 2, (2, queries, 2 * group, 8)]
    *tensors, output_gradient = (torch.randn(shape, generator=generator) for shape in shapes)
    distances = torch.arange(past, past + queries)[:, None] - torch.arange(past + queries)
    mask = (distances >= 0) & (distances < (window or 1000))

    def compute_torch_attention(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.5, enable_gqa=True).transpose(
            1, 2
        )

    fused_results = compute_output_and_gradients(
        lambda *inputs: compute_attention(*inputs, 0.5, window), tensors, output_gradient
    )
    with disable_fusion():
        eager_results = compute_output_and_gradients(
            lambda *inputs: compute_attention(*inputs, 0.5, window), tensors, output_gradient
        )
    expected_results = compute_output_and_gradients(
        compute_torch_attention, [tensor.double() for tensor in tensors], output_gradient
    )
    for fused, eager, expected in zip(fused_results, eager_results, expected_results, strict=True):
        assert torch.equal(fused, eager)
        torch.testing.assert_close(fused.double(), expected, rtol=0, atol=1e-5)

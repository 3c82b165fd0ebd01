from tinytorch import Tensor


def test_sum_passes_the_gradient_to_both_inputs():
    x, y = Tensor([1, 2]), Tensor([3, 4])
    (x + y).backward()
    assert x.grad == y.grad == [1, 1]


def test_product_rule():
    x, y = Tensor([1, 2]), Tensor([3, 4])
    (x * y).backward()
    assert (x.grad, y.grad) == ([3, 4], [1, 2])


def test_gradients_sum_over_every_use():
    x = Tensor([3, -1])
    (x * x + x).backward()
    assert x.grad == [7, -1]

from tinytorch import _C


class Tensor:
    def __init__(self, values, device="cpu", inputs=()):
        self.values = [float(value) for value in values]
        self.device = device
        self.grad = None
        # Pairs of an input and this tensor's derivative with respect to it.
        self._inputs = inputs

    def __add__(self, other):
        ones = [1.0] * len(self.values)
        return Tensor(self._apply(_C.add, self.values, other.values), self.device, [(self, ones), (other, ones)])

    def __mul__(self, other):
        inputs = [(self, other.values), (other, self.values)]
        return Tensor(self._apply(_C.mul, self.values, other.values), self.device, inputs)

    def backward(self, gradient=None):
        """Add the gradient of this tensor's sum to `grad` of every tensor that it was computed from."""
        gradient = gradient or [1.0] * len(self.values)
        self.grad = self._apply(_C.add, self.grad, gradient) if self.grad else gradient
        for tensor, derivative in self._inputs:
            tensor.backward(self._apply(_C.mul, gradient, derivative))

    def _apply(self, operator, left, right):
        return operator(left, right, self.device == "cuda")

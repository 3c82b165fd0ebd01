#include <ATen/Apply.h>
#include <tinytorch/csrc/generated/Operators.h>

int main() {
  return at::apply(at::add_stub, at::Device::CPU, {1, 2}, {3, 4}) == at::Values{4, 6} ? 0 : 1;
}

# Each operator takes two tensors of one size. It gets a dispatch stub and a Python binding.
- func: add
- func: mul

// Mirrors the declaration of TensorBase::const_data_ptr, which C++ files define and CUDA files call.
#include <iosfwd>
#include <type_traits>

struct Tensor {
  template <typename T, std::enable_if_t<!std::is_const<T>::value, int> = 0>
  const T* const_data_ptr() const;
  // Its mangled name differs between the standard libraries, and between the two ABIs of libstdc++.
  void print(std::ostringstream* stream) const;
};

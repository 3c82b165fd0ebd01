// Uses the parts of libstdc++ that PyTorch uses and that have had new symbol versions since GCC 11.
#include <condition_variable>
#include <exception>
#include <iostream>
#include <vector>

void use_runtime(std::condition_variable& condition, std::unique_lock<std::mutex>& lock, int count) noexcept {
  std::vector<std::exception_ptr> errors(count, std::current_exception());
  condition.wait(lock);
  std::cout << errors.size();
}

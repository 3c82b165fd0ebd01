// Parts of the standard library whose header can exist although the feature, or its library code, is missing.
// USES_name is defined for each header that the checkout includes.
#include <string>
#include <thread>
#ifdef USES_bit
#include <bit>
#endif
#ifdef USES_charconv
#include <charconv>
#endif
#ifdef USES_filesystem
#include <filesystem>
#endif
#ifdef USES_ranges
#include <ranges>
#endif
#ifdef USES_span
#include <span>
#endif

int main(int count, char** arguments) {
  std::string text = arguments[0];
#if defined(USES_bit) && __cplusplus > 201703L
  count += std::popcount(1u);
#endif
#ifdef USES_charconv
  std::from_chars(text.data(), text.data() + text.size(), count);
#endif
#ifdef USES_filesystem
  count += std::filesystem::exists(text);
#endif
#if defined(USES_ranges) && __cplusplus > 201703L
  count += *(text | std::views::reverse).begin();
#endif
#if defined(USES_span) && __cplusplus > 201703L
  count += std::span<char*>(arguments, 1).size();
#endif
  std::thread([&] { count += text.size(); }).join();
  return count;
}

#include <stdlib.h>

int in_c(int* value);

int main(void) {
  int value = 0;
  return in_c(&value) ? EXIT_SUCCESS : EXIT_FAILURE;
}

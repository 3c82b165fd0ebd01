# Runs after FBGEMM's project(). A -dev preset omits ATen's vector variants by presetting the C++ checks to OFF.
# FBGEMM reads the same variables, but references its vector kernels regardless, so it gets the C compiler's results.

foreach(variant IN ITEMS AVX2 AVX512)
  if(C_${variant}_FOUND AND NOT CXX_${variant}_FOUND)
    set(CXX_${variant}_FOUND ON)
    set(CXX_${variant}_FLAGS "${C_${variant}_FLAGS}")
  endif()
endforeach()

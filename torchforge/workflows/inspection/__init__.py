"""`forge inspect`: show the resource usage and the generated code of kernels."""

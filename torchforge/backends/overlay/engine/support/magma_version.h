// Stands in for magma_v2.h. Outside the linear algebra library, PyTorch only prints these macros.
#pragma once
#define MAGMA_VERSION_MAJOR "?"
#define MAGMA_VERSION_MINOR "?"
#define MAGMA_VERSION_MICRO "?"

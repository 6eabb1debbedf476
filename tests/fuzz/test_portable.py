"""The drawn cases once more, on the CPU kernels at the width of AVX-512."""

from ops import test_portable

from fuzz import test_kernels

pytestmark = test_portable.pytestmark
TestKernels = test_portable.suite_of(test_kernels)

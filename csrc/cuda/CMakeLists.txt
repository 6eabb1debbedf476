add_library(fastinf_cuda STATIC absent.cpp)

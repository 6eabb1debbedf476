if(NOT FASTINF_CUDA)
  add_library(fastinf_cuda STATIC absent.cpp)
  return()
endif()

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu)
add_library(fastinf_cuda STATIC ${kernels} backend.cpp dispatch.cpp runtime.cpp tuning.cpp
  experts/experts.cpp linear/linear.cpp)

set_source_files_properties(runtime.cpp PROPERTIES
  COMPILE_DEFINITIONS "FASTINF_CUDA_ARCHITECTURES=\"${cuda_code_names}\"")
target_include_directories(fastinf_cuda SYSTEM PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES}>")

set(nvcc_options ${gencode_options} --expt-relaxed-constexpr -Xfatbin=-compress-all)
if(FASTINF_LINEINFO)
  list(APPEND nvcc_options -lineinfo)
elseif(FASTINF_KEEP_PTX)
  list(APPEND nvcc_options -lineinfo -Xptxas=--suppress-debug-info) # the machine code is the same
endif()
if(FASTINF_KEEP_PTX)
  list(TRANSFORM gencode_options REPLACE "(compute_[0-9]+),code=.*" "\\1,code=\\1")
  list(APPEND nvcc_options ${gencode_options})
  list(REMOVE_DUPLICATES nvcc_options)
endif()
if(FASTINF_FORBID_SPILLS)
  list(APPEND nvcc_options
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
target_compile_options(fastinf_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")

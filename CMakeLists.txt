cmake_minimum_required(VERSION 3.26)
project(fastinf LANGUAGES CXX)

option(FASTINF_CUDA "Build the CUDA kernels" ON)
option(FASTINF_FORBID_SPILLS "Fail where a CUDA kernel spills registers or uses local memory" OFF)
option(FASTINF_LINEINFO "Keep source lines in the CUDA kernels, for profilers and sanitizers" OFF)
option(FASTINF_KEEP_PTX "Embed the PTX of every generation, with its source lines, for the tests" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
if(FASTINF_CUDA)
  include(cmake/CudaCompiler.cmake)
  include(cmake/CudaArchitectures.cmake)
endif()

add_library(fastinf_bindings OBJECT
  csrc/bindings/arguments.cpp
  csrc/bindings/operands.cpp
  csrc/bindings/product_arguments.cpp
  csrc/bindings/queue.cpp
  csrc/bindings/tensor.cpp)
target_link_libraries(fastinf_bindings PRIVATE pybind11::module)
pybind11_add_module(_C NO_EXTRAS
  csrc/bindings/module.cpp csrc/bindings/build_id.cpp csrc/bindings/fingerprint.cpp)

add_subdirectory(csrc/cpu)
add_subdirectory(csrc/cuda)
target_link_libraries(_C PRIVATE fastinf_bindings fastinf_cpu fastinf_cuda)
# Our CUDA runtime's symbols must not meet those of the one that torch has loaded.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
target_link_options(_C PRIVATE LINKER:--build-id=sha1)

install(TARGETS _C DESTINATION fastinf)

# Modules for the tests, which are built only on request.
if(FASTINF_CUDA AND FASTINF_KEEP_PTX AND SIMULATED_PYTHON)
  include_directories(tests)
  add_subdirectory(tests/ptx EXCLUDE_FROM_ALL)
  add_subdirectory(tests/simulated EXCLUDE_FROM_ALL)
endif()

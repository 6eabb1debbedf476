cmake_minimum_required(VERSION 3.26)
project(fastinf LANGUAGES CXX)

option(FASTINF_CUDA "Build the CUDA kernels" ON)
option(FASTINF_EMULATOR "Build the test-only host build of the CUDA kernels" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS
  csrc/bindings/module.cpp
  csrc/bindings/arguments.cpp
  csrc/bindings/queue.cpp
  csrc/bindings/tensor.cpp)

add_subdirectory(csrc/cpu)
add_subdirectory(csrc/cuda)
target_link_libraries(_C PRIVATE fastinf_cpu fastinf_cuda)

install(TARGETS _C DESTINATION fastinf)

if(FASTINF_EMULATOR)
  add_subdirectory(tests/emulator)
endif()

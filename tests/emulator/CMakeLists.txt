# csrc/cuda, compiled for the host. `_emulator` is written beside this file, and `_emulator_asan`,
# which is built only on request, into asan/.
include(CheckCXXSourceRuns)

if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "The emulator needs GCC 12 or later: name one with CXX=g++-12.")
endif()

set(cuda ${PROJECT_SOURCE_DIR}/csrc/cuda)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${cuda}/*.cu)
file(GLOB_RECURSE launchers CONFIGURE_DEPENDS ${cuda}/*.cpp)
list(REMOVE_ITEM launchers ${cuda}/runtime.cpp ${cuda}/absent.cpp)
file(GLOB bindings CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/bindings/*.cpp)
list(FILTER bindings EXCLUDE REGEX "/(module|build_id)\\.cpp$")

include_directories(BEFORE shadow ..)
add_compile_options(-fno-strict-aliasing -fno-math-errno)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Fibers keep no shadow stack. Descriptors make the current thread cheap to find.
  add_compile_options(-fcf-protection=none -mtls-dialect=gnu2)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"x86-64-v3\"); }" HOST_HAS_V3)
  if(HOST_HAS_V3)
    add_compile_options(-march=x86-64-v3)
  endif()
endif()

# Tests spend less time in this code than the compiler does, so only the inner loops get the
# optimiser's best. Both modules share the parts that never touch a tensor's memory.
add_library(emulator_bindings OBJECT module.cpp ${bindings})
target_link_libraries(emulator_bindings PRIVATE pybind11::module)
target_compile_options(emulator_bindings PRIVATE -O0)

add_library(emulator_device OBJECT collectives.cpp gpu.cpp trace.cpp ${launchers})
target_compile_options(emulator_device PRIVATE -O3)

set_target_properties(emulator_bindings emulator_device PROPERTIES UNITY_BUILD ON)
set_source_files_properties(${launchers} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties(${kernels} probes.cu PROPERTIES LANGUAGE CXX)

function(add_emulator target folder)
  add_library(${target}_kernels OBJECT EXCLUDE_FROM_ALL probes.cu ${kernels})
  target_compile_options(${target}_kernels PRIVATE -O1 -Wno-unknown-pragmas)
  target_precompile_headers(${target}_kernels PRIVATE
    shadow/keywords.h shadow/cuda/primitives/ptx.cuh <algorithm>)

  add_library(${target}_threads OBJECT EXCLUDE_FROM_ALL block.cpp fiber.cpp instructions.cpp)
  target_compile_options(${target}_threads PRIVATE -O2)
  set_target_properties(${target}_threads PROPERTIES UNITY_BUILD ON)

  pybind11_add_module(${target} NO_EXTRAS ${ARGN} $<TARGET_OBJECTS:${target}_threads>)
  target_link_libraries(${target} PRIVATE ${target}_kernels emulator_bindings emulator_device)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME _emulator LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

add_emulator(_emulator ${CMAKE_CURRENT_SOURCE_DIR})
# instructions.cpp holds the handler, so no run-time library is linked.
target_compile_options(_emulator_kernels PRIVATE -fsanitize=alignment)

add_emulator(_emulator_asan ${CMAKE_CURRENT_SOURCE_DIR}/asan EXCLUDE_FROM_ALL)
foreach(target _emulator_asan_threads _emulator_asan_kernels)
  target_compile_options(${target} PRIVATE
    -g1 -fsanitize=address -fno-sanitize-address-use-after-scope --param=asan-use-after-return=0)
endforeach()
target_link_options(_emulator_asan PRIVATE -fsanitize=address)

add_library(torch_allocator MODULE EXCLUDE_FROM_ALL torch_allocator.cpp)
set_target_properties(torch_allocator PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/asan)
add_dependencies(_emulator_asan torch_allocator)

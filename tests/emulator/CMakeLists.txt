# csrc/cuda, compiled for the host. `_emulator` is written beside this file, and `_emulator_asan`,
# which is built only on request, into asan/.
include(CheckCXXSourceRuns)

set(cuda ${PROJECT_SOURCE_DIR}/csrc/cuda)
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS ${cuda}/*.cu)
file(GLOB_RECURSE launchers CONFIGURE_DEPENDS ${cuda}/*.cpp)
list(REMOVE_ITEM launchers ${cuda}/runtime.cpp ${cuda}/absent.cpp)
file(GLOB bindings CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/bindings/*.cpp)
list(FILTER bindings EXCLUDE REGEX "/module\\.cpp$")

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

# Optimising pybind11 would take longer than it ever saves. Both modules share these objects.
add_library(emulator_bindings OBJECT module.cpp ${bindings})
target_link_libraries(emulator_bindings PRIVATE pybind11::module)
target_compile_options(emulator_bindings PRIVATE -O0)
set_target_properties(emulator_bindings PROPERTIES UNITY_BUILD ON)

# instructions.cpp holds the handler for -fsanitize=alignment, so no run-time library is linked.
set_source_files_properties(${kernels} probes.cu PROPERTIES
  LANGUAGE CXX
  COMPILE_OPTIONS
    "-xc++;-include;${CMAKE_CURRENT_SOURCE_DIR}/shadow/keywords.h;-Wno-unknown-pragmas;-fsanitize=alignment")
set_source_files_properties(collectives.cpp PROPERTIES COMPILE_OPTIONS -O3)

function(add_emulator target folder)
  pybind11_add_module(${target} NO_EXTRAS ${ARGN}
    block.cpp collectives.cpp fiber.cpp gpu.cpp instructions.cpp trace.cpp
    probes.cu ${kernels} ${launchers} $<TARGET_OBJECTS:emulator_bindings>)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME _emulator LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

add_emulator(_emulator ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(_emulator PRIVATE -O2)

add_emulator(_emulator_asan ${CMAKE_CURRENT_SOURCE_DIR}/asan EXCLUDE_FROM_ALL)
target_compile_options(_emulator_asan PRIVATE
  -O1 -g1 -fsanitize=address -fno-sanitize-address-use-after-scope --param=asan-use-after-return=0)
target_link_options(_emulator_asan PRIVATE -fsanitize=address)

add_library(torch_allocator MODULE EXCLUDE_FROM_ALL torch_allocator.cpp)
set_target_properties(torch_allocator PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/asan)
add_dependencies(_emulator_asan torch_allocator)

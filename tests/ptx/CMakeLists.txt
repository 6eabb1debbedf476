# The PTX interpreter: a library for the simulated GPU, and the module `_interpreter`, which is
# written beside this file.
include(CheckCXXSourceRuns)

file(GLOB sources CONFIGURE_DEPENDS interpreter/*.cpp)
add_library(ptx_interpreter OBJECT ${sources})
target_compile_options(ptx_interpreter PRIVATE
  -O2 -fno-math-errno -fno-trapping-math $<$<CXX_COMPILER_ID:GNU>:-fvect-cost-model=dynamic>
  -ffp-contract=off # each instruction rounds where the ISA says
  -fno-strict-aliasing -fwrapv) # registers have no type, and integers wrap
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"x86-64-v3\"); }" HOST_HAS_V3)
  if(HOST_HAS_V3)
    target_compile_options(ptx_interpreter PRIVATE -march=x86-64-v3)
  endif()
endif()

pybind11_add_module(_interpreter NO_EXTRAS module.cpp)
target_compile_options(_interpreter PRIVATE -O0)
target_link_libraries(_interpreter PRIVATE ptx_interpreter)
set_target_properties(_interpreter PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

foreach(generation 75 90)
  set(output ${CMAKE_CURRENT_SOURCE_DIR}/probes.sm_${generation}.ptx)
  add_custom_command(OUTPUT ${output}
    DEPENDS probes.cu ${PROJECT_SOURCE_DIR}/csrc/cuda/primitives/ptx.cuh
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -ptx -lineinfo -arch=compute_${generation}
      -I${PROJECT_SOURCE_DIR}/csrc ${CMAKE_CURRENT_SOURCE_DIR}/probes.cu -o ${output})
  target_sources(_interpreter PRIVATE ${output})
endforeach()
set_source_files_properties(probes.sm_75.ptx probes.sm_90.ptx PROPERTIES HEADER_FILE_ONLY ON)

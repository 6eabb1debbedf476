# The simulated GPU, `_simulated`, which is written beside this file. It links the launchers that
# `_C` has, and is built against the torch and the CUDA headers of SIMULATED_PYTHON.
execute_process(COMMAND ${SIMULATED_PYTHON} ${CMAKE_CURRENT_SOURCE_DIR}/requirements.py
  OUTPUT_VARIABLE paths OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE unfit ERROR_QUIET)
if(unfit)
  return()
endif()
list(GET paths 0 torch)
list(GET paths 1 cuda_headers)
list(GET paths 2 cuobjdump)
set(cuda ${PROJECT_SOURCE_DIR}/csrc/cuda)
include_directories(SYSTEM ${cuda_headers} ${Python_INCLUDE_DIRS})

# The kernels' PTX, as NAME.sm_GENERATION.ptx.
set(ptx ${PROJECT_SOURCE_DIR}/build/ptx)
add_custom_command(OUTPUT ${ptx}/extracted.txt DEPENDS fastinf_cuda
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${ptx}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${ptx}
  COMMAND ${CMAKE_COMMAND} -E chdir ${ptx}
    ${cuobjdump} --extract-ptx all $<TARGET_FILE:fastinf_cuda> > ${ptx}/extracted.txt)
add_custom_target(extracted_ptx DEPENDS ${ptx}/extracted.txt)

file(GLOB aten_sources CONFIGURE_DEPENDS aten/*.cpp)
add_library(simulated_aten OBJECT ${aten_sources})
target_include_directories(simulated_aten SYSTEM PRIVATE ${torch}/include)
target_compile_options(simulated_aten PRIVATE -O1)

file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cpp)
add_library(simulated_cuda OBJECT ${cuda_sources})
target_compile_options(simulated_cuda PRIVATE -O1)
set_target_properties(simulated_aten simulated_cuda PROPERTIES UNITY_BUILD ON)

pybind11_add_module(_simulated NO_EXTRAS module.cpp ${cuda}/runtime.cpp)
target_compile_options(_simulated PRIVATE -O0)
set_source_files_properties(${cuda}/runtime.cpp PROPERTIES
  COMPILE_OPTIONS "-include;simulated/cuda/release_toolkit.h"
  COMPILE_DEFINITIONS
    "FASTINF_CUDA_ARCHITECTURES=\"sm_75 sm_80 sm_89 sm_90 sm_100 sm_120 compute_90\"")
target_link_directories(_simulated PRIVATE ${torch}/lib)
# By its file, or CMake would add NVIDIA's runtime. The runtime.cpp above hides the one in it.
target_link_libraries(_simulated PRIVATE simulated_aten simulated_cuda ptx_interpreter
  fastinf_bindings $<TARGET_FILE:fastinf_cuda> c10 torch_cpu torch_python ${CMAKE_DL_LIBS})
add_dependencies(_simulated fastinf_cuda extracted_ptx _interpreter)
# Under the driver's name, it is what runtime.cpp's dlopen finds.
target_link_options(_simulated PRIVATE LINKER:-soname,libcuda.so.1 LINKER:-z,now)
set_target_properties(_simulated PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

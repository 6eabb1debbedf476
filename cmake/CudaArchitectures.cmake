# Turns `requested_architectures` into CMAKE_CUDA_ARCHITECTURES, and into `cuda_code_names`, which is
# what the binary reports of itself: "sm_80" for machine code and "compute_90" for PTX.

if(NOT requested_architectures)
  # The kernels use nothing newer than sm_90, so its PTX serves every later GPU.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 89-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
elseif(requested_architectures STREQUAL "native")
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
else()
  set(CMAKE_CUDA_ARCHITECTURES ${requested_architectures})
endif()

set(machine_code "")
set(ptx "")
foreach(architecture IN LISTS CMAKE_CUDA_ARCHITECTURES)
  if(NOT architecture MATCHES "^([0-9]+)(-real|-virtual)?$" OR CMAKE_MATCH_1 LESS 75)
    message(FATAL_ERROR
      "Cannot build for the CUDA architecture \"${architecture}\": expected a list of numbers from "
      "75 on, such as \"80;90\", or \"native\" on a machine with a GPU.")
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
    list(APPEND machine_code sm_${CMAKE_MATCH_1})
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-real")
    list(APPEND ptx compute_${CMAKE_MATCH_1})
  endif()
endforeach()
string(JOIN " " cuda_code_names ${machine_code} ${ptx})
message(STATUS "CUDA kernels: ${cuda_code_names}")

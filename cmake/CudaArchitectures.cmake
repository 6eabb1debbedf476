# Turns `requested_architectures` into nvcc's `gencode_options` and into `cuda_code_names`, which is
# what the binary reports of itself: "sm_80" for machine code and "compute_90" for PTX.

# The values of __CUDA_ARCH__ that the kernels tell apart. Each GPU's machine code is assembled from
# the PTX of its generation, which spares a pass through nvcc's front end, the slow part. So the
# kernels and the host agree only on these boundaries: tests/test_architectures.py allows no other.
set(generations 75 80 90 100 120)

if(NOT requested_architectures)
  set(requested_architectures 75-real 80-real 89-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND requested_architectures 100-real 120-real)
  endif()
elseif(requested_architectures STREQUAL "native")
  set(requested_architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
endif()

foreach(architecture IN LISTS requested_architectures)
  if(NOT architecture MATCHES "^([0-9]+)(-real|-virtual)?$" OR CMAKE_MATCH_1 LESS 75)
    message(FATAL_ERROR
      "Cannot build for the CUDA architecture \"${architecture}\": expected a list of numbers from "
      "75 on, such as \"80;90\", or \"native\" on a machine with a GPU.")
  endif()
  foreach(candidate IN LISTS generations)
    if(candidate LESS_EQUAL CMAKE_MATCH_1)
      set(generation ${candidate})
    endif()
  endforeach()
  if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
    list(APPEND machine_code sm_${CMAKE_MATCH_1})
    list(APPEND gencode_options --generate-code=arch=compute_${generation},code=sm_${CMAKE_MATCH_1})
  endif()
  if(NOT CMAKE_MATCH_2 STREQUAL "-real")
    list(APPEND ptx compute_${generation})
    list(APPEND gencode_options --generate-code=arch=compute_${generation},code=compute_${generation})
  endif()
endforeach()
list(REMOVE_DUPLICATES ptx)
string(JOIN " " cuda_code_names ${machine_code} ${ptx})
message(STATUS "CUDA kernels: ${cuda_code_names}")

set(CMAKE_CUDA_ARCHITECTURES OFF)

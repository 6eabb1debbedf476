add_library(fastinf_cpu STATIC backend.cpp cores.cpp instruction_sets.cpp openmp.cpp threads.cpp)
target_link_libraries(fastinf_cpu PRIVATE ${CMAKE_DL_LIBS})

# Compiles kernels/ into the namespace fastinf::cpu::<isa>; the other arguments are its flags.
function(add_cpu_kernels isa)
  add_library(fastinf_cpu_${isa} OBJECT
    kernels/attention.cpp
    kernels/attention_decode.cpp
    kernels/attention_prefill.cpp
    kernels/bfloat16.cpp
    kernels/delta_rule.cpp
    kernels/dequantize.cpp
    kernels/epilogue.cpp
    kernels/experts.cpp
    kernels/gather.cpp
    kernels/int4.cpp
    kernels/int8.cpp
    kernels/linear.cpp
    kernels/lora.cpp
    kernels/norm.cpp
    kernels/plain.cpp
    kernels/quantize.cpp
    kernels/sample.cpp
    kernels/scale.cpp
    kernels/table.cpp
    kernels/tokens.cpp)
  target_compile_definitions(fastinf_cpu_${isa} PRIVATE FASTINF_ISA=${isa})
  target_compile_options(fastinf_cpu_${isa} PRIVATE
    -O2 ${ARGN} -fno-math-errno
    -ffp-contract=off # where a value is rounded is part of an op, so only `fma` fuses
    -fno-tree-vectorize # the loops left scalar are short
    $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>) # on Arm, hoisted loads spill the register tiles
  # The intrinsics' header is a third of the time to compile.
  target_precompile_headers(fastinf_cpu_${isa} PRIVATE kernels/storage.h ../ops/backend.h)
  target_sources(fastinf_cpu PRIVATE $<TARGET_OBJECTS:fastinf_cpu_${isa}>)
endfunction()

# Here GCC's partial redundancy elimination keeps second copies of sums, which spill the tiles.
set_source_files_properties(kernels/attention_decode.cpp kernels/int4.cpp kernels/int8.cpp PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fno-tree-pre>)

add_cpu_kernels(baseline)
# The 16-lane code with no intrinsics, so that any machine can test it. Slow, and never chosen.
add_cpu_kernels(portable16 -DFASTINF_PORTABLE=1 -Og -fno-inline -Wno-psabi)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c -mtune=haswell)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake-avx512
             -mprefer-vector-width=512)
  add_cpu_kernels(avx2 ${avx2})
  add_cpu_kernels(avxvnni ${avx2} -mavxvnni)
  add_cpu_kernels(avx512 ${avx512})
  add_cpu_kernels(avx512vnni ${avx512} -mavx512vnni)
  add_cpu_kernels(avx512bf16 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_cpu_kernels(dotprod -march=armv8.2-a+dotprod)
  add_cpu_kernels(i8mm -march=armv8.2-a+dotprod+i8mm+bf16)
endif()

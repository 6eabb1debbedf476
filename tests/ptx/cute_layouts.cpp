// Prints CuTe's fragment layouts as JSON: for each, the index that [thread][value] maps to.
#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

using namespace cute;

const char* separator = "{";

template <typename Layout>
void print_table(const char* instruction, const char* operand) {
  std::printf("%s\"%s.%s\": [", separator, instruction, operand);
  separator = ",\n";
  for (int thread = 0; thread < size<0>(Layout{}); ++thread) {
    std::printf(thread ? ", [" : "[");
    for (int value = 0; value < size<1>(Layout{}); ++value) {
      std::printf(value ? ", %d" : "%d", static_cast<int>(Layout{}(thread, value)));
    }
    std::printf("]");
  }
  std::printf("]");
}

// Indices are column-major in A as (M, K), in B as (N, K) and in C as (M, N).
template <typename Atom>
void print_mma(const char* name) {
  print_table<typename MMA_Traits<Atom>::ALayout>(name, "a");
  print_table<typename MMA_Traits<Atom>::BLayout>(name, "b");
  print_table<typename MMA_Traits<Atom>::CLayout>(name, "c");
}

// Values and indices count bits.
template <typename Atom>
void print_copy(const char* name) {
  print_table<typename Copy_Traits<Atom>::SrcLayout>(name, "source");
  print_table<typename Copy_Traits<Atom>::DstLayout>(name, "target");
}

int main() {
  print_mma<SM75_16x8x8_F32F16F16F32_TN>("m16n8k8_f16");
  print_mma<SM80_16x8x16_F32F16F16F32_TN>("m16n8k16_f16");
  print_mma<SM80_16x8x16_F32BF16BF16F32_TN>("m16n8k16_bf16");
  print_copy<SM75_U32x4_LDSM_N>("ldmatrix");
  print_copy<SM75_U16x8_LDSM_T>("ldmatrix_transposed");
  std::puts("}");
}

// All fragments are made of 8x8 matrices in which lane 4r + p holds pair p of row r.
#include "emulator/collectives.h"

#include <cstring>

#include "emulator/numbers.h"

namespace fastinf::emulator {
namespace {

// A's words are its matrices (top left, bottom left, top right, bottom right). B's are those of its
// transpose, left to right. C's two pairs are its top and its bottom.
template <int kDepth, float (*widen)(uint32_t)>
void mma(Warp warp) {
  constexpr int kPairs = kDepth / 2;
  uint32_t a_pairs[16 * kPairs], b_pairs[kPairs * 8];
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  Row c[16];
  const auto c_pair = [&](int row, int pair) {
    return reinterpret_cast<float*>(&c[row]) + 2 * pair;
  };
  for (int r = 0; r < 8; ++r) {
    for (int p = 0; p < 4; ++p) {
      const Lane& lane = warp[4 * r + p];
      for (int half = 0; half < kDepth / 8; ++half) {
        a_pairs[r * kPairs + 4 * half + p] = lane.a.word[2 * half];
        a_pairs[(r + 8) * kPairs + 4 * half + p] = lane.a.word[2 * half + 1];
        b_pairs[(4 * half + p) * 8 + r] = lane.b[half];
      }
      std::memcpy(c_pair(r, p), &lane.c[0], 2 * sizeof(float));
      std::memcpy(c_pair(r + 8, p), &lane.c[2], 2 * sizeof(float));
    }
  }

  for (const int shift : {0, 16}) {  // even k, then odd k
    float a[16 * kPairs];
    Row b[kPairs];
    for (int i = 0; i < 16 * kPairs; ++i) a[i] = widen(a_pairs[i] >> shift);
    for (int i = 0; i < kPairs * 8; ++i) {
      reinterpret_cast<float*>(b)[i] = widen(b_pairs[i] >> shift);
    }
    for (int row = 0; row < 16; ++row) {
      for (int pair = 0; pair < kPairs; ++pair) c[row] += a[row * kPairs + pair] * b[pair];
    }
  }

  for (int i = 0; i < kLanes; ++i) {
    std::memcpy(&warp[i].c[0], c_pair(i / 4, i % 4), 2 * sizeof(float));
    std::memcpy(&warp[i].c[2], c_pair(i / 4 + 8, i % 4), 2 * sizeof(float));
  }
}

}  // namespace

void shuffle(Warp warp) {
  for (Lane& lane : warp) lane.b[0] = warp[lane.b[0] % kLanes].a.word[0];
}

void ldmatrix(Warp warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int r = 0; r < 8; ++r) {
      const Chunk row = *warp[8 * matrix + r].row;
      for (int p = 0; p < 4; ++p) warp[4 * r + p].a.word[matrix] = row.word[p];
    }
  }
}

void ldmatrix_transposed(Warp warp) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int p = 0; p < 4; ++p) {
      uint16_t low[8], high[8];
      std::memcpy(low, warp[8 * matrix + 2 * p].row, sizeof low);
      std::memcpy(high, warp[8 * matrix + 2 * p + 1].row, sizeof high);
      for (int r = 0; r < 8; ++r) warp[4 * r + p].a.word[matrix] = low[r] | uint32_t{high[r]} << 16;
    }
  }
}

void mma_m16n8k8_f16(Warp warp) { mma<8, widen_f16>(warp); }
void mma_m16n8k16_f16(Warp warp) { mma<16, widen_f16>(warp); }
void mma_m16n8k16_bf16(Warp warp) { mma<16, widen_bf16>(warp); }

}  // namespace fastinf::emulator

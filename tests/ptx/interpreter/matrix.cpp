// Tensor cores before Hopper: ldmatrix, stmatrix and mma.
#include <cfenv>

#include "ptx/interpreter/access.h"
#include "ptx/interpreter/fragments.h"

namespace ptx {
namespace {

enum Flags { kTransposed = kFirstOwnFlag, kStores = 2 * kFirstOwnFlag, kBf16 = 4 * kFirstOwnFlag };

// Lane 8 * n + r gives the address of row r of matrix n.
void move_matrices(Warp& w, const Instruction& i, u32 lanes) {
  need_whole_warp(w, lanes);
  const bool stores = i.flags & kStores;
  u16* rows[32];
  for (u32 lane = 0; lane < 8u * (i.count - 1); ++lane) {
    const u64 address = w.address(i.operands[0], i.flags & kWideAddress, i.offset, lane);
    rows[lane] = reinterpret_cast<u16*>(
        w.shared(lane, address, 16, stores ? Access::kWrite : Access::kRead));
  }
  for (int n = 0; n < i.count - 1; ++n) {
    u16* tile = w.at<u16>(i.operands[1 + n]);
    for (int r = 0; r < 8; ++r) {
      u16* row = rows[8 * n + r];
      if (!(i.flags & kTransposed)) {
        std::memcpy(stores ? row : tile + 8 * r, stores ? tile + 8 * r : row, 16);
      } else if (stores) {
        for (int c = 0; c < 8; ++c) row[c] = tile[8 * c + r];
      } else {
        for (int c = 0; c < 8; ++c) tile[8 * c + r] = row[c];
      }
    }
  }
}

// Operands: D, A, B and C. `immediate` is the depth.
void mma(Warp& w, const Instruction& i, u32 lanes) {
  need_whole_warp(w, lanes);
  const int depth = i.immediate;
  const bool bf16 = i.flags & kBf16, truncates = w.block.launch.rough;
  const u32 *a_operands = i.operands + 4, *b_operands = a_operands + depth / 4;
  Row a[16], b[8];
  read_a(w, a_operands, depth, bf16, a);
  for (int n = 0; n < depth / 8; ++n) {
    for (int r = 0; r < 8; ++r) widen_eight(w.at<u16>(b_operands[n]) + 8 * r, bf16, &b[r][8 * n]);
  }
  if (truncates) std::fesetround(FE_TOWARDZERO);
  multiply(w, i.operands, a, b, b_operands + depth / 8, depth);
  if (truncates) std::fesetround(FE_TONEAREST);
}

bool decode_mma(Decoder& d) {
  const int depth = d.take("m16n8k16") ? 16 : d.take("m16n8k8") ? 8 : 0;
  const Type result = d.take_type(), a = d.take_type(), b = d.take_type(), c = d.take_type();
  const bool is_known = depth && result.is(Type::kFloat, 32) && c.is(Type::kFloat, 32) &&
                        a.bits == 16 && a.kind == b.kind;
  // The first layout is A's.
  const auto layouts = std::ranges::find(d.statement.parts, "row");
  if (!is_known || !d.take("row") || !d.take("col") || layouts[1] != "col")
    throw Fault("this form of mma");
  d.instruction.immediate = depth;
  d.instruction.flags = (a.kind == Type::kBfloat) * kBf16;
  for (const auto& list : d.statement.operands) d.add(list, 4);
  return d.finish(mma, Flow::kWholeWarp);
}

bool decode_matrix_move(Decoder& d) {
  const bool stores = d.is("stmatrix");
  d.ignore({"m8n8", "x1", "x2", "x4", "b16"});
  decode_address(d, stores ? 0 : 1);
  if (!(d.instruction.flags & kInShared)) throw Fault("a generic address");
  d.instruction.flags |= d.take("trans") * kTransposed | stores * kStores;
  d.add(d[stores ? 1 : 0], 4);
  return d.finish(move_matrices, Flow::kWholeWarp);
}

}  // namespace

void read_a(const Warp& w, const u32* operands, int depth, bool bf16, Row* a) {
  for (int n = 0; n < depth / 4; ++n) {
    for (int r = 0; r < 8; ++r)
      widen_eight(w.at<u16>(operands[n]) + 8 * r, bf16, &a[n % 2 * 8 + r][n / 2 * 8]);
  }
}

// The products of 16-bit numbers are exact, so only the sums round.
[[gnu::noinline]] void multiply(Warp& w, const u32* d, const Row* a, const Row* b, const u32* c,
                                int depth) {
  typedef float Columns [[gnu::vector_size(32)]];
  Columns columns[16], sums[16];
  for (int k = 0; k < depth; ++k) {
    for (int n = 0; n < 8; ++n) columns[k][n] = b[n][k];
  }
  for (int half = 0; half < 16; half += 8) {
    Columns rows[8] = {};
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int m = 0; m < 8; ++m) rows[m] += a[half + m][k] * columns[k];
    }
    std::copy_n(rows, 8, sums + half);
  }
  float results[4][32];
  for (int n = 0; n < 4; ++n) {
    const float* products = reinterpret_cast<const float*>(sums + n / 2 * 8) + n % 2;
    const float zeros[32] = {}, *addends = c ? w.at<float>(c[n]) : zeros;
    for (int lane = 0; lane < 32; ++lane)
      results[n][lane] = canonical(products[2 * lane] + addends[lane]);
  }
  for (int n = 0; n < 4; ++n) std::memcpy(w.at(d[n]), results[n], sizeof results[n]);
}

bool decode_matrix(Decoder& d) {
  if (!d.is("mma") && !d.is("ldmatrix") && !d.is("stmatrix")) return false;
  d.ignore({"sync", "aligned"});
  return d.is("mma") ? decode_mma(d) : decode_matrix_move(d);
}

}  // namespace ptx

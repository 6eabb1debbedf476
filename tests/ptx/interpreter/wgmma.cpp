// Hopper's warpgroup product. docs/internals/hopper.md gives the layouts.
#include "ptx/interpreter/access.h"
#include "ptx/interpreter/fragments.h"

namespace ptx {
namespace {

// Reads 8 rows by 16 of depth from the matrix of a descriptor. A row is an index of M or N.
void read_described(Warp& w, u64 descriptor, bool transposed, bool bf16, u32 first_row, Row* to) {
  const auto field = [&](int bit) { return u32(descriptor >> bit & 0x3fff) << 4; };
  const u32 start = field(0), leading = field(16), stride = field(32);
  // The bytes that are swizzled together.
  const u32 width = std::array{16, 128, 64, 32}[descriptor >> 62];
  const bool swizzled = width > 16;
  if (descriptor >> 49 & 7) w.fail(0, "not implemented: a descriptor's base offset");
  for (u32 n = 0; n < 16; ++n) {
    // Sixteen bytes: eight of k in one row or, if transposed, eight rows for one k.
    u32 address = start + n % 8 * width;
    if (!transposed)
      address += first_row / 8 * stride + n / 8 * (swizzled ? 16 : leading);
    else if (!swizzled)
      address += first_row / 8 * stride + n / 8 * leading;
    else
      address += 2 * first_row % width + 2 * first_row / width * leading + n / 8 * stride;
    address ^= (address >> 7 & (width / 16 - 1)) << 4;

    w.reads.push_back({w.read_groups, address, {}});
    Warp::Read& read = w.reads.back();
    std::memcpy(read.data, w.shared(0, address, 16, Access::kUnwatched), 16);
    if (is_unfenced(w.block, address))
      w.fail(0, "wgmma reads a write that no fence.proxy.async follows");
    float values[8];
    widen_eight(read.data, bf16, values);
    for (int e = 0; e < 8; ++e) (transposed ? to[e][n] : to[n % 8][n / 8 * 8 + e]) = values[e];
  }
}

enum WgmmaFlags { kBf16 = 1, kRegistersA = 2, kTransposedA = 4, kTransposedB = 8 };

// Warp n of the warpgroup has rows 16 * n and on. Each 8 columns are 4 registers, as in mma.
// Operands: the sums of `immediate` columns, A, B's descriptor, and whether to add to the sums.
void wgmma(Warp& w, const Instruction& i, u32 lanes) {
  need_whole_warp(w, lanes);
  const bool bf16 = i.flags & kBf16;
  const u32 *a_operands = i.operands + i.immediate / 2,
            *rest = a_operands + (i.flags & kRegistersA ? 4 : 1);
  Row a[16], b[8];
  if (i.flags & kRegistersA) {
    read_a(w, a_operands, 16, bf16, a);
  } else {
    for (u32 row : {0, 8}) {
      read_described(w, *w.at<u64>(*a_operands), i.flags & kTransposedA, bf16,
                     w.index % 4 * 16 + row, a + row);
    }
  }
  for (u32 column = 0; column < i.immediate; column += 8) {
    read_described(w, *w.at<u64>(rest[0]), i.flags & kTransposedB, bf16, column, b);
    const u32* sums = i.operands + column / 2;
    multiply(w, sums, a, b, *w.at(rest[1]) ? sums : nullptr, 16);
  }
}

// The product was made at once. Its operands in shared memory must have lasted until now.
void wait_for_wgmma(Warp& w, const Instruction& i, u32) {
  std::erase_if(w.reads, [&](const Warp::Read& read) {
    if (read.group + i.immediate >= w.read_groups) return false;
    if (std::memcmp(read.data, w.shared(0, read.address, 16, Access::kUnwatched), 16)) {
      w.fail(0, "shared memory changed under a wgmma in flight");
    }
    return true;
  });
}

void commit_wgmma(Warp& w, const Instruction&, u32) { ++w.read_groups; }

bool decode_product(Decoder& d) {
  if (!d.take_prefix("m64n").ends_with("k16") || d.take_type().kind != Type::kFloat) return false;
  const Type a = d.take_type(), b = d.take_type();
  if (a.bits != 16 || a.kind != b.kind) return false;
  if (d[4][0].value != 1 || d[5][0].value != 1) throw Fault("negated operands");
  const bool in_registers = d[1].size() == 4;
  const bool transposes_a = !in_registers && d[6][0].value, transposes_b = d[d.size() - 1][0].value;
  d.instruction.immediate = 2 * d[0].size();
  d.instruction.flags = (a.kind == Type::kBfloat) * kBf16 | in_registers * kRegistersA |
                        transposes_a * kTransposedA | transposes_b * kTransposedB;
  d.add(d[0], 4);
  d.add(d[1], in_registers ? 4 : 8);
  d.add(d[2], 8);
  d.add(d[3], 0);
  return d.finish(wgmma, Flow::kWholeWarp);
}

}  // namespace

bool decode_wgmma(Decoder& d) {
  if (!d.is("wgmma")) return false;
  d.ignore({"sync", "aligned"});
  if (d.take("mma_async")) return decode_product(d);
  if (d.take("fence")) return d.finish(do_nothing, Flow::kWholeWarp);
  if (d.take("commit_group")) return d.finish(commit_wgmma, Flow::kWholeWarp);
  d.instruction.immediate = d[0][0].value;
  return d.take("wait_group") && d.finish(wait_for_wgmma, Flow::kWholeWarp);
}

}  // namespace ptx

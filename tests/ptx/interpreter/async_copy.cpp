// cp.async. A copy lands as late as it may: its target is poison until the wait that covers it.
#include "ptx/interpreter/access.h"

namespace ptx {
namespace {

// Operands: the target, the source, how many bytes to read, and the target's offset. The rest of
// the `immediate` bytes become zeros.
void start_copy(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    const u32 target =
        w.address(i.operands[0], i.flags & kWideAddress, *w.at<int>(i.operands[3]), lane);
    const u64 source = w.address(i.operands[1], true, i.offset, lane);
    const u32 size = i.immediate, valid = w.at(i.operands[2])[lane];
    if (valid > size) w.fail(lane, "cp.async's source is larger than its target");
    if (source % size) w.fail(lane, "a global address is misaligned");
    w.copies.push_back({lane, w.copy_groups[lane], target, size, {}});
    std::byte* data = w.copies.back().data;
    const u32 step = valid == size ? size : 1;
    for (u32 n = 0; n < valid; n += step) {
      std::memcpy(data + n, w.global(lane, source + n, step, Access::kRead), step);
    }
    std::memset(w.shared(lane, target, size, Access::kCopyStarts), kPoison, size);
  }
}

void commit_copies(Warp& w, const Instruction&, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) ++w.copy_groups[lane];
}

// The latest `immediate` groups stay in flight.
void wait_for_copies(Warp& w, const Instruction& i, u32 lanes) {
  std::erase_if(w.copies, [&](const Warp::Copy& copy) {
    const u32 lane = copy.lane;
    if (!(lanes >> lane & 1) || copy.group + i.immediate >= w.copy_groups[lane]) return false;
    std::memcpy(w.shared(lane, copy.target, copy.size, Access::kCopyLands), copy.data, copy.size);
    return true;
  });
}

void wait_for_all_copies(Warp& w, const Instruction& i, u32 lanes) {
  commit_copies(w, i, lanes);
  wait_for_copies(w, i, lanes);
}

}  // namespace

bool decode_async_copy(Decoder& d) {
  if (!d.is("cp") || d.statement.parts.at(2) == "bulk" || !d.take("async")) return false;
  Instruction& i = d.instruction;
  if (d.take("commit_group")) return d.finish(commit_copies);
  if (d.take("wait_all")) return d.finish(wait_for_all_copies);
  if (d.take("wait_group")) {
    i.immediate = d[0][0].value;
    return d.finish(wait_for_copies);
  }
  d.ignore({"ca", "cg", "shared", "shared::cta", "global", "L2::"});
  i.immediate = d[2][0].value;
  if (i.immediate > sizeof(Warp::Copy::data)) throw Fault("a copy of this size");
  i.offset = d.statement.offsets[1];
  i.flags = d.add_address(0) * kWideAddress;
  d.add(d[1], 8);
  d.add(d[d.size() > 3 ? 3 : 2], 4);
  d.add_constant(d.statement.offsets[0], 4);
  return d.finish(start_copy);
}

}  // namespace ptx

// Branches, barriers, fences and dependent launch.
#include "ptx/interpreter/decoder.h"

namespace ptx {
namespace {

constexpr int kWaits = 1;

// Operands: the barrier, and the threads that it expects, or 0 for all.
void arrive(Warp& w, const Instruction& i, u32 lanes) {
  const u32 lane = *Lanes{lanes}, id = w.at(i.operands[0])[lane],
            threads = w.at(i.operands[1])[lane];
  if (id >= w.block.barriers.size() || threads % 32) w.fail(lane, "no such barrier");
  ++w.block.barriers[id].arrived;
  w.block.barriers[id].expected = threads / 32;
  ++w.block.events;
  if (i.flags & kWaits) w.barrier = id;
  w.yield = true;
}

void sync_warp(Warp& w, const Instruction&, u32) { w.synced = w.block.history.tick(); }
void fence_proxy(Warp& w, const Instruction&, u32) {
  w.block.history.fenced = w.block.history.tick();
}
void wait_for_earlier_kernels(Warp& w, const Instruction&, u32 lanes) { w.waited |= lanes; }
void trap(Warp& w, const Instruction&, u32 lanes) { w.fail(*Lanes{lanes}, "trap"); }

bool decode_branch(Decoder& d) {
  d.ignore({"uni", "idx"});
  if (d.is("bra")) {
    d.instruction.offset = d.statement.targets.at(0);
    return d.finish(nullptr, Flow::kBranch);
  }
  for (const u32 target : d.statement.targets) d.add_constant(target, 4);
  d.add(d[0], 4);
  return d.finish(nullptr, Flow::kIndirect);
}

bool decode_barrier(Decoder& d) {
  if (d.take("warp")) {
    d.add(d[0], 4);
    return d.take("sync") && d.finish(sync_warp, Flow::kMembers);
  }
  d.ignore({"cta", "aligned"});
  if (d.take("sync") || !d.take("arrive")) d.instruction.flags = kWaits;
  d.add(d[0], 4);
  d.size() > 1 ? d.add(d[1], 4) : d.add_constant(0, 4);
  d.kernel.only_block_barriers &= d.size() == 1;
  return d.finish(arrive, Flow::kWholeWarp);
}

bool decode_fence(Decoder& d) {
  if (d.take("mbarrier_init")) {
    d.ignore({"release", "cluster"});
    return d.finish(do_nothing);
  }
  d.ignore({"shared::cta"});
  return d.take("proxy") && d.take("async") && d.finish(fence_proxy);
}

}  // namespace

bool decode_control(Decoder& d) {
  if (d.is("bra") || d.is("brx")) return decode_branch(d);
  if (d.is("ret") || d.is("exit")) return d.finish(nullptr, Flow::kExit);
  if (d.is("trap") || d.is("brkpt")) return d.finish(trap);
  if (d.is("bar") || d.is("barrier")) return decode_barrier(d);
  if (d.is("fence")) return decode_fence(d);
  if (d.is("griddepcontrol")) {
    if (d.take("wait")) return d.finish(wait_for_earlier_kernels);
    return d.take("launch_dependents") && d.finish(do_nothing);
  }
  if (d.is("setmaxnreg")) {
    d.ignore({"inc", "dec", "sync", "aligned", "u32"});
    return d.finish(do_nothing, Flow::kWholeWarp);
  }
  return false;
}

}  // namespace ptx

// Hopper's mbarrier and bulk copies. A copy lands as late as it may: when somebody waits for it.
#include <utility>

#include "ptx/interpreter/access.h"

namespace ptx {
namespace {

// Shared addresses may come in registers of either width. Their offsets are operands too. Bit
// `position` of the flags says that the address at that operand is wide.
void add_shared_address(Decoder& d, size_t n, int position) {
  d.instruction.flags |= d.add_address(n) << position;
  d.add_constant(d.statement.offsets[n], 4);
}

u32 shared_address(const Warp& w, const Instruction& i, int position, u32 lane) {
  return w.address(i.operands[position], i.flags >> position & 1,
                   *w.at<int>(i.operands[position + 1]), lane);
}

Mbarrier& mbarrier_at(Warp& w, const Instruction& i, u32 lane) {
  const auto found = w.block.mbarriers.find(shared_address(w, i, 0, lane));
  if (found == w.block.mbarriers.end()) w.fail(lane, "no mbarrier.init has made this an mbarrier");
  return found->second;
}

// A phase ends when no arrivals and no bytes are outstanding.
void settle(Warp& w, Mbarrier& m) {
  ++w.block.events;
  if (m.pending || m.bytes) return;
  m.phase ^= 1;
  m.pending = m.expected;
}

enum Action { kInit = 1, kInvalidate = 2, kExpect = 4, kArrive = 8 };

// Operands: the mbarrier, and a count or a number of bytes. `immediate` holds the actions.
void update(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    const u32 address = shared_address(w, i, 0, lane);
    const int value = w.at(i.operands[2])[lane];
    if (i.immediate == kInit) {
      std::memset(w.shared(lane, address, 8, Access::kUnwatched), kPoison, 8);
      w.block.mbarriers[address] = {value, value};
    } else if (i.immediate == kInvalidate) {
      w.block.mbarriers.erase(address);
    } else {
      Mbarrier& m = mbarrier_at(w, i, lane);
      if (i.immediate & kExpect) m.bytes += value;
      if (i.immediate & kArrive) m.pending -= i.immediate & kExpect ? 1 : value;
      if (m.pending < 0) w.fail(lane, "too many arrivals at an mbarrier");
      settle(w, m);
    }
  }
}

// True once the phase of this parity has ended. So on a new mbarrier a wait for 1 passes at once.
void try_wait(Warp& w, const Instruction& i, u32 lanes) {
  u32 done = 0;
  Mbarrier* waiting = nullptr;
  for (const u32 lane : Lanes{lanes}) {
    Mbarrier& m = mbarrier_at(w, i, lane);
    const u32 parity = w.at(i.operands[3])[lane] & 1;
    if (m.phase != parity)
      done |= 1u << lane;
    else
      waiting = &m;
  }
  // A copy lands only when a warp tries again, so a wait that does not loop sees poison.
  const bool again = std::exchange(w.waiting_at, waiting) == waiting;
  if (waiting && again && !waiting->pending && !waiting->copies.empty()) {
    const auto& [target, data] = waiting->copies.front();
    std::memcpy(&w.block.shared[target - kSharedBase], data.data(), data.size());
    waiting->bytes -= data.size();
    waiting->copies.erase(waiting->copies.begin());
    settle(w, *waiting);
  }
  w.set_predicate(i.operands[2], done, lanes);
  w.yield = done != lanes;
}

TensorMap tensor_map(Warp& w, u32 operand, u32 lane) {
  const u64 address = w.at<u64>(operand)[lane];
  TensorMap map;
  if (address % 64) w.fail(lane, "a misaligned tensor map");
  if (address >> 32 == kParamWindow >> 32)
    std::memcpy(&map, &w.block.launch.parameters[u32(address)], 128);
  else
    std::memcpy(&map, w.global(lane, address, 64, Access::kRead), 128);
  return map;
}

u32 box_bytes(const TensorMap& map) {
  u32 bytes = map.strides[0];
  for (u32 axis = 0; axis < map.rank; ++axis) bytes *= map.box[axis];
  return bytes;
}

// Visits each element of a box: its shared address, and its global one or 0 outside the tensor.
// The box is dense in shared memory, and then swizzled by its absolute addresses.
template <typename Visit>
void each_element(Warp& w, u32 lane, const TensorMap& map, const int* corner, u32 first,
                  Visit visit) {
  const u32 size = map.strides[0], chunks = std::max(map.swizzle_bytes / 16, 1u);
  if (first % 128) w.fail(lane, "a box in shared memory is not aligned to 128 bytes");
  if (map.swizzle_bytes && map.box[0] * size != map.swizzle_bytes) {
    w.fail(lane, "not implemented: a box whose rows are not as long as its swizzle");
  }
  for (u32 n = 0; n < box_bytes(map) / size; ++n) {
    u64 global = map.base;
    bool inside = true;
    for (u32 axis = 0, rest = n; axis < map.rank; rest /= map.box[axis++]) {
      const int64_t index = corner[axis] + int64_t{rest % map.box[axis]};
      inside &= index >= 0 && index < map.extents[axis];
      global += index * map.strides[axis];
    }
    const u32 address = first + n * size;
    visit(address ^ (address >> 7 & (chunks - 1)) << 4, inside ? global : 0, size);
  }
}

std::array<int, 5> corner_of(const Warp& w, const Instruction& i, int position, u32 lane) {
  std::array<int, 5> corner{};
  for (int n = position; n < i.count; ++n) corner[n - position] = w.at(i.operands[n])[lane];
  return corner;
}

constexpr int kTiled = 1;

// Operands: the mbarrier, the target, and then a map and a corner or, if untiled, a source and a
// size.
void start_load(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    const u32 target = shared_address(w, i, 2, lane);
    std::vector<std::byte> data;
    if (i.immediate == kTiled) {
      const TensorMap map = tensor_map(w, i.operands[4], lane);
      data.resize(box_bytes(map));
      each_element(
          w, lane, map, corner_of(w, i, 5, lane).data(), target, [&](u32 to, u64 from, u32 size) {
            if (from)
              std::memcpy(&data.at(to - target), w.global(lane, from, size, Access::kRead), size);
          });
    } else {
      data.resize(w.at(i.operands[5])[lane]);
      if (data.size() % 16) w.fail(lane, "a bulk copy is not a multiple of 16 bytes");
      for (u32 n = 0; n < data.size(); n += 16) {
        std::memcpy(
            &data[n],
            w.global(lane, w.at<u64>(i.operands[4])[lane] + i.offset + n, 16, Access::kRead), 16);
      }
    }
    for (u32 n = 0; n < data.size(); n += 16) {
      std::memset(w.shared(lane, target + n, 16, Access::kUnwatched), kPoison, 16);
    }
    std::fill_n(&w.block.history.writers[target - kSharedBase], data.size(), 0);
    mbarrier_at(w, i, lane).copies.push_back({target, std::move(data)});
    ++w.block.events;
  }
}

void start_store(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    const u32 source = shared_address(w, i, 0, lane);
    w.stores.push_back(
        {w.store_groups, source, tensor_map(w, i.operands[2], lane), corner_of(w, i, 3, lane)});
    w.shared(lane, source, 16, Access::kUnwatched);
    if (is_unfenced(w.block, source))
      w.fail(lane, "a bulk store reads a write that no fence.proxy.async follows");
  }
}

void wait_for_stores(Warp& w, const Instruction& i, u32) {
  std::erase_if(w.stores, [&](const Warp::BulkStore& store) {
    if (store.group + i.immediate >= w.store_groups) return false;
    each_element(w, 0, store.map, store.corner.data(), store.source,
                 [&](u32 from, u64 to, u32 size) {
                   if (to)
                     std::memcpy(w.global(0, to, size, Access::kWrite),
                                 w.shared(0, from, size, Access::kUnwatched), size);
                 });
    return true;
  });
}

void commit_stores(Warp& w, const Instruction&, u32) { ++w.store_groups; }

// A cluster is one block, so any other block's address is out of bounds.
void map_address(Warp& w, const Instruction& i, u32 lanes) {
  for (const u32 lane : Lanes{lanes}) {
    w.at(i.operands[0])[lane] = w.at(i.operands[2])[lane] ? kAll : w.at(i.operands[1])[lane];
  }
}

bool decode_mbarrier(Decoder& d) {
  d.ignore({"shared", "shared::", "b64", "release", "acquire", "cta", "cluster"});
  d.kernel.only_block_barriers = false;
  if (d.take("try_wait") || d.take("test_wait")) {
    add_shared_address(d, 1, 0);
    d.add(d[0], 0);
    d.add(d[2], 4);
    return d.take("parity") && d.finish(try_wait, Flow::kMayYield);
  }
  d.instruction.immediate = d.take("init") * kInit | d.take("inval") * kInvalidate |
                            d.take("expect_tx") * kExpect | d.take("arrive") * kArrive;
  const size_t address =
      d.instruction.immediate & kArrive ? 1 : 0;  // after a state, which no wait here takes
  add_shared_address(d, address, 0);
  d.size() > address + 1 ? d.add(d[address + 1], 4) : d.add_constant(1, 4);
  return d.finish(update);
}

bool decode_bulk_copy(Decoder& d) {
  d.ignore({"async", "bulk", "tile", "1d", "2d", "3d", "4d", "5d", "global", "shared::", "L2::"});
  if (d.take("commit_group")) return d.finish(commit_stores);
  if (d.take("wait_group")) {
    d.take("read");
    d.instruction.immediate = d[0][0].value;
    return d.finish(wait_for_stores);
  }
  const bool tiled = d.take("tensor"), stores = d.take("bulk_group");
  d.instruction.immediate = tiled * kTiled;
  if (stores) {
    if (!tiled) return false;
    add_shared_address(d, 1, 0);
  } else {
    d.take("mbarrier::complete_tx::bytes");
    add_shared_address(d, tiled ? 2 : 3, 0);
    add_shared_address(d, 0, 2);
    d.instruction.offset = d.statement.offsets[1];
  }
  const auto& global = d[stores ? 0 : 1];
  for (size_t n = 0; n < global.size(); ++n) d.add(global[n], n ? 4 : 8);
  if (!tiled) d.add(d[2], 4);
  return d.finish(stores ? start_store : start_load);
}

}  // namespace

bool decode_bulk(Decoder& d) {
  if (d.is("mbarrier")) return decode_mbarrier(d);
  if (d.is("cp")) return decode_bulk_copy(d);
  if (!d.is("mapa")) return false;
  d.ignore({"shared::cluster", "u32"});
  for (const auto& list : d.statement.operands) d.add(list, 4);
  return d.finish(map_address);
}

}  // namespace ptx

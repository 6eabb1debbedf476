// Runs blocks one at a time, and each warp until it must wait. Lanes that part run lowest address
// first, and join where their addresses meet.
#include <atomic>
#include <numeric>
#include <optional>
#include <random>

#include "ptx/interpreter/counters.h"
#include "ptx/interpreter/races.h"
#include "ptx/interpreter/syntax.h"

namespace ptx {
namespace {

constexpr u64 kMostInstructions = u64{1} << 32;  // in one block
constexpr u64 kLongestStretch = 1 << 20;         // between two looks at that limit
constexpr int kMostIdleRounds = 1000;

struct alignas(64) CacheLine {
  std::byte bytes[64];
};

u32 special_register(const Block& block, const std::string& name, u32 thread) {
  const Dim& size = block.launch.block;
  const Dim tid{thread % size[0], thread / size[0] % size[1], thread / size[0] / size[1]};
  const int axis = name.back() - 'x';
  if (name.starts_with("%tid.")) return tid[axis];
  if (name.starts_with("%ntid.")) return size[axis];
  if (name.starts_with("%ctaid.") || name.starts_with("%clusterid.")) return block.index[axis];
  if (name.starts_with("%nctaid.") || name.starts_with("%nclusterid."))
    return block.launch.grid[axis];
  if (name == "%laneid") return thread % 32;
  if (name.starts_with("%cluster_cta")) return 0;  // a cluster is one block
  if (name.starts_with("%cluster_ncta")) return 1;
  throw Fault("not implemented: " + name);
}

// Joins the paths that have met, and removes the lowest that can go on. Returns it, and where the
// next path stands.
std::pair<Warp::Path, const Instruction*> take_path(Warp& w) {
  const Instruction* const code = w.block.kernel.code.data();
  auto& paths = w.paths;
  std::ranges::sort(paths, {}, &Warp::Path::pc);
  for (size_t i = paths.size() - 1; i; --i) {
    if (paths[i].pc != paths[i - 1].pc) continue;
    paths[i - 1] = {paths[i].pc, paths[i].lanes | paths[i - 1].lanes};
    paths.erase(paths.begin() + i);
  }

  const auto chosen = std::ranges::find(paths, false, &Warp::Path::blocked);
  if (chosen == paths.end()) {
    w.current = code + paths[0].pc;
    w.fail(*Lanes{paths[0].lanes}, "lanes wait at different warp-wide instructions");
  }
  const Warp::Path path = *chosen;
  const auto next = paths.erase(chosen);
  return {path, next == paths.end() ? nullptr : code + next->pc};
}

// Sends lanes to a branch's target, or out of the kernel.
void divert(Warp& w, const Instruction& i, u32 lanes) {
  if (i.flow == Flow::kBranch) {
    w.paths.push_back({u32(i.offset), lanes});
  } else if (i.flow == Flow::kIndirect) {
    for (const u32 lane : Lanes{lanes}) {
      const u32 choice = w.at(i.operands[i.count - 1])[lane];
      if (choice >= i.count - 1u) w.fail(lane, "no such branch target");
      w.paths.push_back({*w.at(i.operands[choice]), 1u << lane});
    }
  } else {
    w.alive &= ~lanes;
    for (Warp::Path& path : w.paths) path.blocked = false;
  }
}

// Whether every lane that the instruction waits for is on this path.
bool have_gathered(const Warp& w, const Instruction& i, u32 on_path, u32 active) {
  if (i.flow == Flow::kMayYield) return true;
  const u32 first = *Lanes{active};
  const u32 needed =
      w.alive & (i.flow == Flow::kMembers ? w.at(i.operands[i.count - 1])[first] : kAll);
  if (needed & ~on_path) return false;
  if (needed != active) w.fail(first, "the lanes that run this are not those that it names");
  return true;
}

// Runs one path until its lanes part, it meets another, or it must wait.
void run_path(Warp& w) {
  const Instruction* const code = w.block.kernel.code.data();
  auto [path, next_path] = take_path(w);
  const Instruction* i = code + path.pc;
  u64 executed = 0;
  for (; i != next_path; ++i, ++executed) {
    const u32 active = path.lanes & (*w.at(i->guard) ^ i->negate);
    if (!active) continue;
    w.current = i;
    std::atomic_ref(i->executed).store(true, std::memory_order_relaxed);
    if (i->flow == Flow::kPlain) {
      i->run(w, *i, active);
    } else if (i->flow == Flow::kBranch && active == path.lanes && w.paths.empty() &&
               executed < kLongestStretch) {
      i = code + i->offset - 1;
    } else if (i->flow <= Flow::kExit) {
      divert(w, *i++, active);
      path.lanes &= ~active;
      break;
    } else {
      path.blocked = !have_gathered(w, *i, path.lanes, active);
      if (path.blocked) break;
      i->run(w, *i, active);
      if (!w.yield) continue;
      ++i;
      break;
    }
  }
  path.pc = i - code;
  if (path.lanes) w.paths.push_back(path);
  w.block.executed += executed + 1;
  if (w.block.executed > kMostInstructions) w.fail(0, "the block does not end");
}

void run_warp(Warp& w) {
  for (w.yield = false; w.alive && !w.yield;) run_path(w);
  if (!w.alive && !w.stores.empty()) {
    w.fail(0, "a warp ends while a bulk store still reads shared memory");
  }
}

void release_barriers(Block& block) {
  const u32 left = std::ranges::count_if(block.warps, [](const Warp& w) { return w.alive; });
  for (int id = 0; id < std::ssize(block.barriers); ++id) {
    auto& [arrived, expected] = block.barriers[id];
    if (!arrived || arrived < (expected ? expected : left)) continue;
    arrived = 0;
    if (!expected) block.history.synced = block.history.tick();
    for (Warp& w : block.warps) {
      if (w.barrier == id) w.barrier = -1;
    }
  }
}

void start_block(Block& block, CacheLine* register_files, size_t lines_per_warp, u32 threads) {
  const Kernel& kernel = block.kernel;
  std::ranges::fill(block.shared, std::byte{kPoison});
  block.barriers = {};
  block.mbarriers.clear();
  block.warps.clear();
  block.executed = 0;
  for (u32 first = 0; first < threads; first += 32) {
    const u32 index = first / 32;
    block.warps.push_back({block, register_files[index * lines_per_warp].bytes, index});
    Warp& w = block.warps.back();
    w.alive = threads - first < 32 ? (1u << (threads - first)) - 1 : kAll;
    w.paths = {{0, w.alive}};
    std::memcpy(w.registers, kernel.registers.data(), kernel.registers.size());
    for (const auto& [name, slot] : kernel.specials) {
      for (u32 lane = 0; lane < 32; ++lane) {
        w.at(slot)[lane] = special_register(block, name, first + lane);
      }
    }
  }
  start_watching_block(block);
}

void run_block(Block& block, std::mt19937_64& random) {
  std::vector<Warp*> order;
  for (Warp& w : block.warps) order.push_back(&w);
  for (int idle_rounds = 0; !order.empty();) {
    const u64 events = block.events;
    std::shuffle(order.begin(), order.end(), random);
    for (Warp* w : order) {
      if (w->barrier >= 0) continue;
      run_warp(*w);
      release_barriers(block);
    }
    block.events += std::erase_if(order, [](Warp* w) { return !w->alive; });
    idle_rounds = block.events == events ? idle_rounds + 1 : 0;
    if (idle_rounds > kMostIdleRounds) order[0]->fail(0, "deadlock");
  }
}

}  // namespace

std::string describe(const Kernel& kernel, size_t instruction) {
  const std::string source = source_of(kernel, instruction);
  return "`" + std::string(kernel.origins[instruction].text) + "`" +
         (source.empty() ? "" : " at " + source);
}

void Warp::fail(u32 lane, std::string_view why) const {
  using std::to_string;
  const auto [x, y, z] = block.index;
  throw Fault(block.kernel.name + ", block (" + to_string(x) + ", " + to_string(y) + ", " +
              to_string(z) + "), thread " + to_string(32 * index + lane) + ": " + std::string(why) +
              ": " + describe(block.kernel, current - block.kernel.code.data()));
}

void run(const Kernel& kernel, const Launch& launch) {
  check_block(kernel, launch.block);
  const u32 threads = launch.block[0] * launch.block[1] * launch.block[2],
            warps = (threads + 31) / 32;
  const size_t lines_per_warp = kernel.registers.size() / sizeof(CacheLine) + 1;
  const auto register_files = std::make_unique_for_overwrite<CacheLine[]>(warps * lines_per_warp);
  std::optional<AccessCounter> counter;
  if (launch.counters) counter.emplace(kernel, *launch.counters);
  Block block{kernel, launch, counter ? &*counter : nullptr};
  block.shared.resize(launch.shared_bytes);
  block.warps.reserve(warps);
  start_watching_launch(block);

  const Dim& grid = launch.grid;
  std::mt19937_64 random(launch.seed);
  std::vector<u64> order(u64{grid[0]} * grid[1] * grid[2]);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  bool waited = false;
  for (const u64 i : order) {
    if (i == 0 && launch.skips_first_block) continue;
    block.index = {u32(i % grid[0]), u32(i / grid[0] % grid[1]), u32(i / grid[0] / grid[1])};
    start_block(block, register_files.get(), lines_per_warp, threads);
    run_block(block, random);
    waited |= std::ranges::any_of(block.warps, &Warp::waited);
  }
  // Idle blocks may leave at once. If all did, the next kernel's wait would not cover the last one.
  if (launch.dependent && !waited && !launch.skips_first_block) {
    throw Fault(kernel.name + ": no thread of a dependent launch ran griddepcontrol.wait");
  }
  if (counter) counter->finish();
}

}  // namespace ptx

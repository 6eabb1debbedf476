// Chooses each token's experts, and sorts the choices by expert into tiles for the linear kernels.
//
// A warp takes one token, and a block 32 of them. The sort counts, with no atomics, so its result
// is always the same. A choice's slot is the sum of the choices for earlier experts, for its expert
// in earlier blocks, and for its expert earlier in its block. Each block finds the last of these,
// and the block that finishes last the other two.
#include <algorithm>

#include "cuda/argmax.cuh"
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/number.cuh"

namespace fastinf::cuda {
namespace {

static_assert(kMaxTopK <= kWarpSize, "a lane holds one choice");

// Followed in shared memory by uint8_t[warps][experts].
struct Shared {
  int first_slots[kMaxExperts + 1], first_tiles[kMaxExperts + 1];
  bool sorts;
};

// Lane j gets choice j, for j < top_k.
template <typename T>
FASTINF_DEVICE Choice choose(const ExpertsArgs& args, const T* logits) {
  Choice choice{};
  Candidate last{INT_MAX, -1};
#pragma unroll 1
  for (int j = 0; j < args.top_k; ++j) {
    Candidate best;
#pragma unroll 4
    for (int expert = lane_id(); expert < args.experts; expert += kWarpSize) {
      const Candidate next{rank_of(to_float(logits[expert])), expert};
      if (last.beats(next)) best.keep_better(next);
    }
    best.keep_best_of_warp();
    if (j == lane_id()) choice.expert = best.index;
    last = best;
  }

  const float logit = to_float(logits[choice.expert]), peak = shuffle(logit, 0);
  const auto weigh = [&](float value) { return ptx::exp2((value - peak) * kLog2E); };
  float total = 0;
  if (args.renormalize) {
    if (lane_id() < args.top_k) total = weigh(logit);
  } else {
#pragma unroll 4
    for (int expert = lane_id(); expert < args.experts; expert += kWarpSize) {
      total += weigh(to_float(logits[expert]));
    }
  }
  choice.share = weigh(logit) * ptx::reciprocal(warp_sum(total));
  return choice;
}

FASTINF_DEVICE void write_tile(const ExpertsArgs& args, const Routing& routing, int index,
                               int expert, int begin, int end) {
  routing.into_tiles[index] = {expert * 2 * static_cast<int>(args.inner), begin, end};
  routing.down_tiles[index] = {expert * static_cast<int>(args.hidden), begin, end};
}

// Replaces each of `count` values with the sum of those before it, and returns the sum of all.
template <typename Int>
FASTINF_DEVICE int thread_scan(Int* values, int count, int stride) {
  int total = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    const int value = values[i * stride];
    values[i * stride] = total;
    total += value;
  }
  return total;
}

// The same by a warp, which leaves the sum of all in values[count].
FASTINF_DEVICE void warp_scan(int* values, int count) {
  int total = 0;
#pragma unroll 1
  for (int i = lane_id(); i - lane_id() < count; i += kWarpSize) {
    const int value = i < count ? values[i] : 0, through = total + warp_running_sum(value);
    if (i < count) values[i] = through - value;
    total = ptx::shuffle(through, kWarpSize - 1);
  }
  if (lane_id() == 0) values[count] = total;
}

// For the last block. Choices arrive with their place among their block's for the same expert.
FASTINF_DEVICE void assign_slots(const ExpertsArgs& args, const Routing& routing, Shared& shared) {
  const int blocks = gridDim.x, size = routing.tile_tokens;
  for (int expert = thread_id(); expert < args.experts; expert += thread_count()) {
    const int slots = thread_scan(routing.counts + int64_t{expert} * blocks, blocks, 1);
    shared.first_slots[expert] = slots;
    shared.first_tiles[expert] = ceil_div(slots, size);
  }
  ptx::sync_block();
  if (warp_id() < 2) warp_scan(warp_id() ? shared.first_tiles : shared.first_slots, args.experts);
  ptx::sync_block();

  for (int expert = thread_id(); expert < args.experts; expert += thread_count()) {
    const int end = shared.first_slots[expert + 1];
    int index = shared.first_tiles[expert];
#pragma unroll 1
    for (int begin = shared.first_slots[expert]; begin < end; begin += size) {
      write_tile(args, routing, index++, expert, begin, std::min(begin + size, end));
    }
  }
  const int used = shared.first_tiles[args.experts];
#pragma unroll 1
  for (int index = used + thread_id(); index < routing.tile_count; index += thread_count()) {
    write_tile(args, routing, index, 0, 0, 0);
  }
#pragma unroll 1
  for (int i = thread_id(); i < args.tokens * args.top_k; i += thread_count()) {
    const Choice choice = routing.choices[i];
    const int token = i / args.top_k;
    const int slot = shared.first_slots[choice.expert] + choice.slot +
                     routing.counts[int64_t{choice.expert} * blocks + token / kRouteBlockTokens];
    routing.choices[i].slot = slot;
    routing.sources[slot] = token;
  }
}

template <typename T>
__global__ void __launch_bounds__(kRouteBlockTokens* kWarpSize)
    route_kernel(const ExpertsArgs args, const Routing routing, int32_t* counter) {
  const int token = blockIdx.x * kRouteBlockTokens + warp_id();
  const bool chooses = token < args.tokens && lane_id() < args.top_k;
  const int64_t index = int64_t{token} * args.top_k + lane_id();
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  Choice choice{};
  if (token < args.tokens) choice = choose(args, row_of<T>(args.logits, token));

  if (routing.tile_tokens == 1) {
    if (!chooses) return;
    choice.slot = static_cast<int>(index);
    routing.choices[index] = choice;
    routing.sources[index] = token;
    return write_tile(args, routing, choice.slot, choice.expert, choice.slot, choice.slot + 1);
  }

  auto& shared = *static_cast<Shared*>(ptx::shared_memory());
  auto* places = reinterpret_cast<uint8_t*>(&shared + 1);
  uint8_t* own_places = places + warp_id() * args.experts;
#pragma unroll 1
  for (int expert = lane_id(); expert < args.experts; expert += kWarpSize) own_places[expert] = 0;
  ptx::sync_warp();
  if (chooses) own_places[choice.expert] = 1;
  ptx::sync_block();
  for (int expert = thread_id(); expert < args.experts; expert += thread_count()) {
    routing.counts[int64_t{expert} * gridDim.x + blockIdx.x] =
        thread_scan(places + expert, warp_count(), args.experts);
  }
  ptx::sync_block();
  if (chooses) routing.choices[index] = {choice.expert, own_places[choice.expert], choice.share};
  if (gridDim.x == 1 || arrives_last(counter, gridDim.x, shared.sorts)) {
    assign_slots(args, routing, shared);
  }
}

}  // namespace

void launch_route(const ExpertsArgs& args, const Routing& routing, const Context& context) {
  const int fewest = routing.tile_tokens == 1 ? 1 : 4;  // the sort wants threads, and two warps
  const int warps = std::clamp<int64_t>(args.tokens, fewest, kRouteBlockTokens);
  const LaunchShape shape{{ceil_div(args.tokens, kRouteBlockTokens)},
                          warps * kWarpSize,
                          int{sizeof(Shared)} + warps * args.experts};
  with_dtype(args.dtype, [&]<typename T> {
    launch("route", route_kernel<T>, shape, context, args, routing, context.counters);
  });
}

}  // namespace fastinf::cuda

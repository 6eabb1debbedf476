// Flash-decoding: attention for one new token of each sequence, with QK norm, rotation and cache
// append fused.
//
// A block takes one KV head, up to eight query heads that share it, and one split of the cached
// keys. Its warps take tiles of 16 keys in turn, from global memory straight into fragments; the
// first tile is loaded before the wait, as no running kernel writes cached tokens. Each warp, and
// the new token, gives a partial result, and the block merges them. Where a sequence uses several
// splits, the block that finishes last merges those in the same way.
//
// The codes of an int8 cache become fragments as they are, and their scales multiply the scores and
// the weights.
#include "cuda/attention/heads.cuh"
#include "cuda/attention/int8_cache.cuh"
#include "cuda/attention/partial.cuh"
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/mma.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kTileKeys = 16;
static_assert(kKeyTile % kTileKeys == 0);
constexpr int kHeads = kDecodeBlockHeads;

constexpr int block_heads(const AttentionArgs& args) { return std::min(args.group, int{kHeads}); }

// Followed in shared memory by Partial[teams + 1][heads].
template <typename T, int kDim>
struct alignas(16) NewToken {
  T queries[kHeads][kDim + 32];  // padded against bank conflicts
  T key[kDim], value[kDim];
  bool merges_splits;
};

// A head of 512 is too much for a warp's registers, so a team of two takes each tile. Both make the
// scores, from one part of the keys after the other, and each sums its own part of the values.
constexpr int part_dim(int dim) { return std::min(dim, 256); }
constexpr int team_size(int dim) { return dim / part_dim(dim); }

// Weights times the scales of codes are raised by this, clear of float16's subnormals.
constexpr float kWeightRaise = 64;

// The i-th of the four keys whose scores and values a lane has.
FASTINF_DEVICE int own_key(int i) { return 2 * quad_slot() + i % 2 + i / 2 * 8; }

template <typename Stored, int kDim>
struct Tile {
  Chunk keys[2][kDim / 32];              // keys quad and quad + 8; chunks slot, slot + 4, ...
  Chunk values[4][kDim / 64];            // the lane's own keys; chunks quad, quad + 8, ...
  float key_scales[4], value_scales[4];  // of codes, for its own keys

  template <typename T>
  static FASTINF_DEVICE Chunk halves(Chunk loaded) {
    if constexpr (kIsCodes<Stored>) return Codes<T, Encoding::kInt8>{loaded}.halves(0);
    return loaded;
  }

  // Key i lies `offset_of(i)` elements after the first. Keys from `count` on, and elements from
  // `width` on, are zero.
  template <typename OffsetOf>
  FASTINF_DEVICE void load_keys(const Stored* rows, OffsetOf offset_of, int count, int width) {
    load_scales(key_scales, rows, offset_of, count, width);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = quad_id() + i * 8;
      load_row(keys[i], rows + offset_of(key), key < count, width, quad_slot(), 4);
    }
  }

  template <typename OffsetOf>
  FASTINF_DEVICE void load_values(const Stored* rows, OffsetOf offset_of, int count, int width) {
    load_scales(value_scales, rows, offset_of, count, width);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = own_key(i);
      load_row(values[i], rows + offset_of(key), key < count, width, quad_id(), 8);
    }
  }

 private:
  template <typename OffsetOf>
  static FASTINF_DEVICE void load_scales(float (&scales)[4], const Stored* rows, OffsetOf offset_of,
                                         int count, int width) {
    if constexpr (kIsCodes<Stored>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scales[i] = own_key(i) < count ? scale_of(rows + offset_of(own_key(i)), width) : 0;
      }
    }
  }

  static FASTINF_DEVICE Chunk load_eight(const Stored* from) {
    if constexpr (kIsCodes<Stored>) return load_codes(from);
    return ptx::load_streaming(from);
  }

  template <int kCount>
  static FASTINF_DEVICE void load_row(Chunk (&chunks)[kCount], const Stored* row, bool exists,
                                      int width, int index, int step) {
#pragma unroll
    for (Chunk& chunk : chunks) {
      chunk = exists && index * 8 < width ? load_eight(row + index * 8) : Chunk{};
      index += step;
    }
  }
};

// One warp's partial results. Scores are Q K^T, which leaves head `quad` with each quad, in the
// layout of a b operand; the sums are V^T P^T, which leaves heads 2 slot + {0, 1} with each lane.
template <typename T, typename Stored, int kDim>
class WarpHeads {
  static constexpr int kPartDim = part_dim(kDim), kParts = team_size(kDim);

 public:
  // In a team, the tile starts with the first part of the keys alone, and the two loads fetch the
  // rest. `score_of(dot, key)` counts keys from the tile's start.
  template <typename LoadKeys, typename LoadValues, typename ScoreOf>
  FASTINF_DEVICE void absorb(const Tile<Stored, kPartDim>& tile, LoadKeys load_keys,
                             LoadValues load_values, const T* query, ScoreOf score_of) {
    float dots[2][4] = {};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (part > 0) load_keys(part);
      const auto* chunks = reinterpret_cast<const Chunk*>(query + part * kPartDim);
#pragma unroll
      for (int i = 0; i < kPartDim / 32; ++i) {
        const Chunk q = ptx::load_shared(chunks + quad_slot() + 4 * i);
        mma_chunks<T>(dots[0], q, {}, tile.template halves<T>(tile.keys[0][i]));
        mma_chunks<T>(dots[1], q, {}, tile.template halves<T>(tile.keys[1][i]));
      }
    }
    if (kParts > 1) load_values();
    float p[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float dot = dots[i / 2][i % 2];
      p[i] = score_of(kIsCodes<Stored> ? dot * tile.key_scales[i] : dot, own_key(i));
    }
    const float own = softmax_.raise_peak(warp_max<4>(fmaxf(fmaxf(p[0], p[1]), fmaxf(p[2], p[3]))));
    const float shrink[2] = {shuffle(own, 8 * quad_slot()), shuffle(own, 8 * quad_slot() + 4)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      p[i] = softmax_.weigh(p[i]);
      if (kIsCodes<Stored>) p[i] *= tile.value_scales[i] * kWeightRaise;
    }
    const uint32_t b0 = pack_pair<T>(p[0], p[1]), b1 = pack_pair<T>(p[2], p[3]);

    // A word holds two elements of one value; an a operand wants one element of two values.
    constexpr uint32_t kLowHalves = 0x5410, kHighHalves = 0x7632;
#pragma unroll
    for (int w = 0; w < kPartDim / 16; ++w) {
      const auto word = [&](int key) {
        return tile.template halves<T>(tile.values[key][w / 4]).word[w % 4];
      };
      const Chunk a = {ptx::permute_bytes(word(0), word(1), kLowHalves),
                       ptx::permute_bytes(word(0), word(1), kHighHalves),
                       ptx::permute_bytes(word(2), word(3), kLowHalves),
                       ptx::permute_bytes(word(2), word(3), kHighHalves)};
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[w][i] *= shrink[i % 2];
      mma<T>(sums_[w], a, b0, b1);
    }
  }

  FASTINF_DEVICE void write(Partial<kDim>* partials, int heads, int first_d) {
    softmax_.total = warp_sum<4>(softmax_.total);
    if (first_d == 0 && quad_slot() == 0 && quad_id() < heads)
      partials[quad_id()].softmax = softmax_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = 2 * quad_slot() + i % 2;
      if (head >= heads) continue;
#pragma unroll
      for (int w = 0; w < kPartDim / 16; ++w) {
        partials[head].sums[first_d + (quad_id() + w / 4 * 8) * 8 + w % 4 * 2 + i / 2] =
            kIsCodes<Stored> ? sums_[w][i] / kWeightRaise : sums_[w][i];
      }
    }
  }

 private:
  Softmax softmax_;
  float sums_[kPartDim / 16][4] = {};
};

// A warp makes the partial result of the new token alone, whose weight is one.
template <typename T, int kDim>
FASTINF_DEVICE void attend_to_self(const AttentionArgs& args, const NewToken<T, kDim>& token,
                                   int kv_head, int head, Partial<kDim>& partial) {
  float dot = 0;
#pragma unroll
  for (int d = lane_id(); d < kDim; d += kWarpSize) {
    dot = fmaf(to_float(token.queries[head][d]), to_float(token.key[d]), dot);
    partial.sums[d] = to_float(token.value[d]);
  }
  dot = warp_sum(dot);
  if (lane_id() == 0)
    partial.softmax = {score(args, dot, 0, 0) + bias_of<T>(args.bias, kv_head, 0), 1};
}

// `kPerToken` is `args.per_token`, whose lookups would cost the other tables registers.
template <typename T, typename Stored, int kDim, bool kPerToken>
__global__ void __launch_bounds__(kMaxThreads)
    decode_attention_kernel(const AttentionArgs args, const KeySplits key_splits, void* scratch,
                            int32_t* counters) {
  if (ptx::arch() < 80 && kDim == 512) return;  // never launched, and it would spill
  const int head_blocks = ceil_div(args.group, kHeads), split = blockIdx.y;
  const int first_member = blockIdx.x % head_blocks * kHeads;
  const int kv_head = blockIdx.x / head_blocks % args.kv_heads;
  const int index = blockIdx.x / head_blocks / args.kv_heads;
  const int heads = std::min(args.group - first_member, int{kHeads});
  ptx::launch_dependents();

  const Sequence sequence = args.sequences[index];
  const int cached = sequence.rows > 0 ? sequence.cached : 0;
  const int oldest = Mask(args, cached + 1).begin(cached), base = oldest / kTileKeys * kTileKeys;
  const int splits = key_splits.used_by(cached - base);
  if (split >= splits) return;  // without waiting: the next kernel can use the room
  const int share = ceil_div(cached - base, splits * kTileKeys) * kTileKeys;
  const int end = std::min(base + (split + 1) * share, cached);
  const int teams = warp_count() / team_size(kDim), team = warp_id() / team_size(kDim);
  const int first_d = warp_id() % team_size(kDim) * part_dim(kDim), step = teams * kTileKeys;
  int first_key = base + split * share + team * kTileKeys;

  const KvRows<Stored> keys(args, Which::kKeys, index, kv_head);
  const KvRows<Stored> values(args, Which::kValues, index, kv_head);
  Tile<Stored, part_dim(kDim)> tile;
  const auto offset_of = [&](int i) -> int64_t {
    if (!kPerToken) return i * keys.stride;
    return keys.at(std::min(first_key + i, end - 1)) - keys.at(first_key);
  };
  const auto load_keys = [&](int part) {
    const int d = part * part_dim(kDim);
    tile.load_keys(keys.at(first_key) + d, offset_of, end - first_key, args.head_dim - d);
  };
  const auto load_values = [&] {
    tile.load_values(values.at(first_key) + first_d, offset_of, end - first_key,
                     args.head_dim - first_d);
  };
  const auto load_tile = [&] {
    load_keys(0);
    if (team_size(kDim) == 1) load_values();
    const int later = first_key + step + lane_id() % kTileKeys;
    if (later >= end) return;
    const Stored* row = lane_id() < kTileKeys ? keys.at(later) : values.at(later);
#pragma unroll
    for (int d = 0; d < kDim; d += 64) {
      if (d < args.head_dim) ptx::prefetch_l2(row + d);
    }
  };
  const bool appends = args.k.data;  // if not, a running kernel may be writing any of the cache
  if (appends && first_key < end) load_tile();

  auto& token = *static_cast<NewToken<T, kDim>*>(ptx::shared_memory());
  auto* partials = reinterpret_cast<Partial<kDim>*>(&token + 1);
  for (int i = thread_id(); i < int{sizeof(token) / sizeof(Chunk)}; i += thread_count()) {
    ptx::store_shared(reinterpret_cast<Chunk*>(&token) + i, {});
  }
  const auto load_slope = [&] {
    return slope_of(args, kv_head, first_member + std::min(quad_id(), heads - 1));
  };
  const bool holds_slope = ptx::arch() < 100 || kDim != 256;  // or that register would spill
  const float slope = holds_slope ? load_slope() : 0;
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  if (sequence.rows == 0) return;
  if (!appends && first_key < end) load_tile();

  const int row = sequence.first_row;
  for (int job = warp_id(); job < heads + 2; job += warp_count()) {
    const bool is_query = job < heads, is_key = job == heads;
    const int member = first_member + job;
    T* head = is_query ? token.queries[job] : is_key ? token.key : token.value;
    const auto slot = [&] { return is_key ? keys.at(cached) : values.at(cached); };
    if constexpr (kIsCodes<Stored>) {
      if (!is_query && !appends) {
        dequantize_head(head, slot(), args.head_dim);
        continue;
      }
    }
    const T* source = is_query  ? head_of<T>(args.q, row, kv_head, member)
                      : appends ? head_of<T>(is_key ? args.k : args.v, row, kv_head)
                                : reinterpret_cast<const T*>(slot());
    const Norm norm = is_query  ? norm_of<T>(args.q_norm, kv_head * args.group + member)
                      : appends ? norm_of<T>(is_key ? args.k_norm : args.v_norm, kv_head)
                                : Norm{};
    prepare_head<T, kDim>(head, source, args.head_dim, norm,
                          is_query || (is_key && appends) ? args.rotary : Rotary{}, row,
                          is_query ? query_factor<T>(args.query_scale, row) : 1.f);
    if constexpr (kIsCodes<Stored>) {
      const bool writes = split == 0 && first_member == 0;
      if (!is_query) quantize_head<kWarpSize>(writes ? slot() : nullptr, head, args.head_dim);
    }
  }
  ptx::sync_block();

  WarpHeads<T, Stored, kDim> warp;
  while (first_key < end) {
    warp.absorb(tile, load_keys, load_values, token.queries[quad_id()], [&](float dot, int offset) {
      const int key = first_key + offset;
      if (key < oldest || key >= end) return -INFINITY;
      const float value = score(args, dot, holds_slope ? slope : load_slope(), cached - key);
      return kDim > kMaxBiasedDim ? value : value + bias_of<T>(args.bias, kv_head, cached - key);
    });
    first_key += step;
    if (first_key < end) load_tile();
  }
  warp.write(partials + team * heads, heads, first_d);

  if (split == 0) {
    // The last warps have the fewest tiles.
    for (int head = warp_count() - 1 - warp_id(); head < heads; head += warp_count()) {
      attend_to_self(args, token, kv_head, head, partials[teams * heads + head]);
    }
    if (const int d = 8 * thread_id();
        !kIsCodes<Stored> && args.cache && appends && first_member == 0 && d < args.head_dim) {
      ptx::store_global(keys.at(cached) + d, *reinterpret_cast<const Chunk*>(token.key + d));
      ptx::store_global(values.at(cached) + d, *reinterpret_cast<const Chunk*>(token.value + d));
    }
  }
  ptx::sync_block();

  const auto finish = [&](int head, int d, Softmax softmax, Floats<4> sums) {
    write_merged<T>(args, row, kv_head, first_member + head, d, softmax, sums);
  };
  const auto of_splits = [&] {
    return static_cast<Partial<kDim>*>(scratch) +
           int64_t{blockIdx.x} * gridDim.y * block_heads(args);
  };
  const int count = teams + (split == 0);
  merge(partials, count, heads, [&](int head, int d, Softmax softmax, Floats<4> sums) {
    if (splits == 1) return finish(head, d, softmax, sums);
    Partial<kDim>& partial = of_splits()[split * heads + head];
    Packed<float>::narrow(sums).store(partial.sums + d);
    if (d == 0) partial.softmax = softmax;
  });
  if (splits > 1 && arrives_last(counters + blockIdx.x, splits, token.merges_splits)) {
    merge(of_splits(), splits, heads, finish);
  }
}

int64_t blocks_per_split(const AttentionArgs& args) {
  return int64_t{args.sequence_count} * args.kv_heads * ceil_div(args.group, kHeads);
}

template <typename T, int kDim>
void launch_with(const AttentionArgs& args, const AttentionPlan& plan, const Context& context) {
  const int partials = (plan.warps / team_size(kDim) + 1) * block_heads(args);
  const LaunchShape shape{
      {blocks_per_split(args), plan.splits.most},
      plan.warps * kWarpSize,
      static_cast<int>(sizeof(NewToken<T, kDim>) + partials * sizeof(Partial<kDim>))};
  auto kernel = args.per_token ? decode_attention_kernel<T, T, kDim, true>
                               : decode_attention_kernel<T, T, kDim, false>;
  if constexpr (kDim <= kMaxInt8CacheDim) {
    if (args.cache_int8) kernel = decode_attention_kernel<T, int8_t, kDim, false>;
  }
  launch("decode_attention", kernel, shape, context, args, plan.splits, context.scratch,
         context.counters);
}

}  // namespace

ScratchSize decode_attention_scratch(const AttentionArgs& args, const AttentionPlan& plan) {
  if (plan.splits.most == 1) return {};
  ScratchSize size{.counters = blocks_per_split(args)};
  with_constant<64, 128, 256, 512>(plan.padded_dim, [&]<int kDim> {
    size.bytes = size.counters * plan.splits.most * block_heads(args) * sizeof(Partial<kDim>);
  });
  return size;
}

void launch_decode_attention(const AttentionArgs& args, const AttentionPlan& plan,
                             const Context& context) {
  with_half_dtype(args.dtype, [&]<typename T> {
    with_constant<64, 128, 256, 512>(plan.padded_dim,
                                     [&]<int kDim> { launch_with<T, kDim>(args, plan, context); });
  });
}

}  // namespace fastinf::cuda

// Attention for many queries, on tensor cores, with the scores never leaving registers.
//
// A block takes a tile of one head's queries, a quarter for each warp, and walks the keys a tile at
// a time. Values are copied while the scores are made, and the next keys while the values are used.
// Cached ones come from far, and a short piece of a prompt has too little work to hide that behind,
// so L2 is asked for them two tiles ahead.
#include "cuda/attention/heads.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/launchers.h"
#include "cuda/primitives/launch.cuh"
#include "cuda/primitives/mma.cuh"
#include "cuda/primitives/shared_tile.cuh"

namespace fastinf::cuda {
namespace {

constexpr int kWarps = 4;

// As large as 255 registers and sm_75's 64 KB of shared memory allow.
template <int kDim>
struct Shape {
  static constexpr int kBlocksM = kDim <= 128 ? 2 : 1;  // of 16 queries, for each warp
  static constexpr int kWarpRows = 16 * kBlocksM;
  static constexpr int kRows = kWarps * kWarpRows;
  static constexpr int kKeys = kDim <= 64 ? 64 : 32;
  static constexpr int kRowChunks = kDim / 8;
  static constexpr int kSharedBytes = (kRows + 2 * kKeys) * kRowChunks * sizeof(Chunk);
  using Tile = SharedTile<kRowChunks>;
};

// A warp copies its `kCount` rows of a tile. What lies past `valid_rows` or the head becomes zero.
template <int kCount, int kRowChunks, typename T>
FASTINF_DEVICE void copy_rows(SharedTile<kRowChunks> tile, const T* source, int64_t stride,
                              int valid_rows, int head_dim) {
  constexpr int kStep = kWarpSize / kRowChunks;
  const int chunk = lane_id() % kRowChunks, first = lane_id() / kRowChunks;
  if (chunk * 8 >= head_dim) valid_rows = 0;
  source += first * stride + chunk * 8;
#pragma unroll
  for (int i = 0; i < kCount; i += kStep, source += kStep * stride) {
    copy_or_zero(tile.at(first + i, chunk) + warp_id() * kCount * kRowChunks, source,
                 first + i < valid_rows);
  }
  commit_copies();
}

// One warp's queries. Row 2 m + h of a lane is query 16 m + 8 h + quad of the warp.
template <typename T, int kDim>
class WarpQueries {
  using S = Shape<kDim>;
  using Tile = typename S::Tile;
  static constexpr int kM = S::kBlocksM, kN = S::kKeys / 8;

 public:
  using Scores = float[kM][kN][4];

  static FASTINF_DEVICE void multiply(Scores& scores, Tile queries, Tile keys) {
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      Chunk a[kM];
#pragma unroll
      for (int m = 0; m < kM; ++m) a[m] = queries.load_a(warp_id() * kM + m, k);
#pragma unroll
      for (int n = 0; n < kN; n += 2) {
        const Chunk b = keys.load_b(n / 2, k);
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          mma<T>(scores[m][n], a[m], b.word[0], b.word[1]);
          mma<T>(scores[m][n + 1], a[m], b.word[2], b.word[3]);
        }
      }
    }
  }

  // Calls visit(score, query, key), with both counted from the start of the warp's tile.
  template <typename Visit>
  static FASTINF_DEVICE void for_each(Scores& scores, Visit visit) {
#pragma unroll
    for (int row = 0; row < 2 * kM; ++row) {
#pragma unroll
      for (int i = 0; i < 2 * kN; ++i) {
        visit(at(scores, row, i), 8 * row + quad_id(), i / 2 * 8 + 2 * quad_slot() + i % 2);
      }
    }
  }

  // The scores are `factor` times what is passed.
  FASTINF_DEVICE void absorb(Scores& scores, float factor, Tile values) {
    float shrink[2 * kM], least = 1;
#pragma unroll
    for (int row = 0; row < 2 * kM; ++row) {
      float peak = at(scores, row, 0);
#pragma unroll
      for (int i = 1; i < 2 * kN; ++i) peak = fmaxf(peak, at(scores, row, i));
      shrink[row] = softmax_[row].raise_peak(warp_max<4>(peak) * factor);
      least = fminf(least, shrink[row]);
    }
    if (least < 1) {  // ever rarer as a row grows long
#pragma unroll
      for (int row = 0; row < 2 * kM; ++row) {
#pragma unroll
        for (int i = 0; i < kDim / 4; ++i) at(sums_, row, i) *= shrink[row];
      }
    }
#pragma unroll
    for (int row = 0; row < 2 * kM; ++row) {
#pragma unroll
      for (int i = 0; i < 2 * kN; ++i) {
        at(scores, row, i) = softmax_[row].weigh(at(scores, row, i), factor);
      }
    }
#pragma unroll
    for (int k = 0; k < kN; k += 2) {
      Chunk a[kM];  // two adjacent c fragments are one a fragment
#pragma unroll
      for (int m = 0; m < kM; ++m) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto& c = scores[m][k + i / 2];
          a[m].word[i] = pack_pair<T>(c[i % 2 * 2], c[i % 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int n = 0; n < kDim / 8; n += 2) {
        const Chunk b = values.load_b_transposed(k / 2, n / 2);
#pragma unroll
        for (int m = 0; m < kM; ++m) {
          mma<T>(sums_[m][n], a[m], b.word[0], b.word[1]);
          mma<T>(sums_[m][n + 1], a[m], b.word[2], b.word[3]);
        }
      }
    }
  }

  // Through the warp's own rows of `staging`, so that whole chunks reach global memory.
  FASTINF_DEVICE void write(Tile staging, T* out, int64_t stride, int rows, int head_dim) {
    staging.chunks += warp_id() * S::kWarpRows * S::kRowChunks;
#pragma unroll
    for (int row = 0; row < 2 * kM; ++row) {
      const float share = ptx::reciprocal(warp_sum<4>(softmax_[row].total));
#pragma unroll
      for (int n = 0; n < S::kRowChunks; ++n) {
        staging.at(8 * row + quad_id(), n)->word[quad_slot()] =
            pack_pair<T>(at(sums_, row, 2 * n) * share, at(sums_, row, 2 * n + 1) * share);
      }
    }
    ptx::sync_warp();
    const int chunk = lane_id() % S::kRowChunks;
#pragma unroll 4
    for (int i = 0; i < S::kWarpRows; i += kWarpSize / S::kRowChunks) {
      const int row = i + lane_id() / S::kRowChunks;
      const Chunk result = ptx::load_shared(staging.at(row, chunk));
      if (row < rows && chunk * 8 < head_dim)
        ptx::store_global(out + row * stride + chunk * 8, result);
    }
  }

 private:
  template <int kColumns>
  static FASTINF_DEVICE float& at(float (&fragments)[kM][kColumns][4], int row, int i) {
    return fragments[row / 2][i / 2][row % 2 * 2 + i % 2];
  }

  Softmax softmax_[2 * kM];
  float sums_[kM][kDim / 8][4] = {};
};

template <typename T, int kDim>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    flash_attention_kernel(const AttentionArgs args) {
  using S = Shape<kDim>;
  using Warp = WarpQueries<T, kDim>;
  const int heads = args.kv_heads * args.group, index = blockIdx.x / heads;
  const int kv_head = blockIdx.x % heads / args.group, member = blockIdx.x % args.group;
  const int first_row = (gridDim.y - 1 - blockIdx.y) * S::kRows;  // the longest causal rows first
  const Sequence sequence = args.sequences[index];
  ptx::launch_dependents();
  ptx::wait_for_previous_kernel();
  if (first_row >= sequence.rows) return;

  const typename S::Tile queries{static_cast<Chunk*>(ptx::shared_memory())};
  const typename S::Tile keys{queries.chunks + S::kRows * S::kRowChunks};
  const typename S::Tile values{keys.chunks + S::kKeys * S::kRowChunks};
  const KvRows<T> key_rows(args, KvRows<T>::kKeys, index, kv_head);
  const KvRows<T> value_rows(args, KvRows<T>::kValues, index, kv_head);

  const int warp_index = uniform_warp_id();
  const Mask mask(args, sequence.cached + sequence.rows);
  const int begin = mask.begin(sequence.cached + first_row) / S::kKeys * S::kKeys;
  const int end = mask.end(sequence.cached + first_row + S::kRows - 1);
  const auto copy_tile = [&](typename S::Tile tile, const KvRows<T>& rows, int first_key) {
    const int key = first_key + warp_index * (S::kKeys / kWarps);
    copy_rows<S::kKeys / kWarps>(tile, rows.at(std::min(key, end - 1)), rows.stride, end - key,
                                 args.head_dim);
    constexpr int kWarpKeys = S::kKeys / kWarps;
    const int later = key + 2 * S::kKeys + lane_id() % kWarpKeys, d = lane_id() / kWarpKeys * 64;
    if (later < sequence.cached && d < args.head_dim) ptx::prefetch_l2(rows.at(later) + d);
  };

  const int warp_row = first_row + warp_index * S::kWarpRows, warp_rows = sequence.rows - warp_row;
  const int token = sequence.first_row + std::min(warp_row, sequence.rows - 1);
  const int first_query = sequence.cached + warp_row;
  copy_rows<S::kWarpRows>(queries, head_of<T>(args.q, token, kv_head, member), args.q.token_stride,
                          warp_rows, args.head_dim);
  copy_tile(keys, key_rows, begin);

  const bool plain = args.scale > 0 && args.soft_cap == 0 && !args.slopes;
  Warp warp;
  for (int first_key = begin; first_key < end; first_key += S::kKeys) {
    const int last_query = first_query + S::kWarpRows - 1, last_key = first_key + S::kKeys - 1;
    const bool sees_any =
        warp_rows > 0 && mask.begin(first_query) <= last_key && first_key < mask.end(last_query);
    const bool sees_all = mask.sees(last_query, first_key) && mask.sees(first_query, last_key);

    await_copies<0>();
    copy_tile(values, value_rows, first_key);
    typename Warp::Scores scores = {};
    if (sees_any) Warp::multiply(scores, queries, keys);

    await_copies<0>();
    if (last_key + 1 < end) copy_tile(keys, key_rows, last_key + 1);
    if (!sees_any) continue;
    if (!plain) {
      const float slope = slope_of(args, kv_head, member);
      Warp::for_each(scores, [&](float& value, int query, int key) {
        value = score(args, value, slope, first_query + query - first_key - key);
      });
    }
    if (!sees_all) {
      Warp::for_each(scores, [&](float& value, int query, int key) {
        if (!mask.sees(first_query + query, first_key + key)) value = -INFINITY;
      });
    }
    warp.absorb(scores, plain ? args.scale * kLog2E : 1.f, values);
  }
  warp.write(queries, output_of<T>(args, token, kv_head, member), args.out.stride, warp_rows,
             args.head_dim);
}

template <typename T, int kDim>
void launch_with(const AttentionArgs& args, const Context& context) {
  using S = Shape<kDim>;
  const Grid grid{int64_t{args.sequence_count} * args.kv_heads * args.group,
                  ceil_div(args.max_rows, S::kRows)};
  launch("flash_attention", flash_attention_kernel<T, kDim>,
         {grid, kWarps * kWarpSize, S::kSharedBytes}, context, args);
}

}  // namespace

void launch_flash_attention(const AttentionArgs& args, const AttentionPlan& plan,
                            const Context& context) {
  with_half_dtype(args.dtype, [&]<typename T> {
    with_constant<64, 128, 256>(plan.padded_dim,
                                [&]<int kDim> { launch_with<T, kDim>(args, context); });
  });
}

}  // namespace fastinf::cuda

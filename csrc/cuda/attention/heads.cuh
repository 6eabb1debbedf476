// Where queries, keys and values lie, and how a new head is normalised and rotated.
#pragma once

#include "cuda/normalize.cuh"
#include "cuda/primitives/threads.cuh"
#include "ops/attention.h"

namespace fastinf::cuda {

template <typename T>
FASTINF_DEVICE const T* head_of(const Heads& heads, int64_t token, int kv_head, int member = 0) {
  return static_cast<const T*>(heads.data) + token * heads.token_stride +
         kv_head * heads.kv_head_stride + member * heads.group_stride;
}

template <typename T>
FASTINF_DEVICE T* output_of(const AttentionArgs& args, int64_t token, int kv_head, int member) {
  return row_of<T>(args.out, token) + (kv_head * args.group + member) * args.head_dim;
}

// One sequence's keys, or its values, for one KV head: in the cache, or else among the packed
// tokens. An aligned run of 16 never crosses a page, so its rows are `stride` apart.
template <typename T>
class KvRows {
 public:
  enum Which { kKeys, kValues };

  FASTINF_DEVICE KvRows(const AttentionArgs& args, Which which, int index, int kv_head)
      : args_(args), index_(index) {
    const Sequence& sequence = args.sequences[index];
    if (args.cache) {
      const KvLayer& layer = *args.cache;
      stride = layer.slot_stride;
      base_ = static_cast<T*>(which == kKeys ? layer.keys : layer.values) +
              kv_head * layer.head_stride + sequence.page_offset * stride;
      if (!args.pages) base_ += index * layer.page_stride;
    } else {
      const Heads heads = which == kKeys ? args.k : args.v;
      stride = heads.token_stride;
      base_ = const_cast<T*>(head_of<T>(heads, sequence.first_row, kv_head));
    }
  }

  FASTINF_DEVICE T* at(int key) const {
    if (!args_.pages) return base_ + key * stride;
    const int shift = static_cast<int>(args_.cache->page_shift);
    const int page = args_.pages[index_ * args_.pages_stride + (key >> shift)];
    return base_ + page * args_.cache->page_stride + (key & ((1 << shift) - 1)) * stride;
  }

  int64_t stride;

 private:
  const AttentionArgs& args_;
  int index_;
  T* base_;
};

// A warp reads one head, normalises it, rotates it if there is a table, and writes it. Lane l takes
// elements l, l + 32 and so on, and reads their partners too, so all loads are in flight at once.
template <typename T, int kDim>
FASTINF_DEVICE void prepare_head(T* target, const T* source, int head_dim, const Norm& norm,
                                 const Rotary& rotary, int64_t token) {
  constexpr int kSlots = kDim / kWarpSize;
  const int turned = rotary.table ? 2 * rotary.pairs : 0;
  const auto leads = [&](int d) { return rotary.interleaved ? d % 2 == 0 : d < rotary.pairs; };
  const auto partner_of = [&](int d) {
    const int gap = rotary.interleaved ? 1 : rotary.pairs;
    return leads(d) ? d + gap : d - gap;
  };

  Packed<T, 1> own[kSlots] = {}, partner[kSlots] = {};
  float cosine[kSlots] = {}, sine[kSlots] = {};
#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const int d = lane_id() + i * kWarpSize;
    if (d < head_dim) own[i] = {source[d]};
    if (d < turned) {
      const int pair = rotary.interleaved ? d / 2 : leads(d) ? d : d - rotary.pairs;
      partner[i] = {source[partner_of(d)]};
      cosine[i] = rotary.table[token * turned + pair];
      sine[i] = rotary.table[token * turned + rotary.pairs + pair];
    }
  }

  if (norm.kind != NormKind::kNone) {
    const auto for_each_value = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kSlots; ++i) {
        if (lane_id() + i * kWarpSize < head_dim) visit(own[i][0]);
      }
    };
    const RowStats stats =
        row_stats(norm, head_dim, for_each_value, [](float x) { return warp_sum(x); });
#pragma unroll
    for (int i = 0; i < kSlots; ++i) {
      const int d = lane_id() + i * kWarpSize;
      if (d < head_dim) own[i] = NormColumns<T, 1>(norm, d).rounded(norm, own[i], stats);
      if (d < turned) {
        partner[i] = NormColumns<T, 1>(norm, partner_of(d)).rounded(norm, partner[i], stats);
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kSlots; ++i) {
    const int d = lane_id() + i * kWarpSize;
    if (d < turned) {
      const float cross = partner[i][0] * sine[i];
      target[d] = from_float<T>(fmaf(own[i][0], cosine[i], leads(d) ? -cross : cross));
    } else if (d < head_dim) {
      own[i].store(target + d);
    }
  }
}

}  // namespace fastinf::cuda

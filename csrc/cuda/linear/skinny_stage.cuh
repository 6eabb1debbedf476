// One stage of the skinny GEMM's ring: how it is laid out, filled and multiplied.
#pragma once

#include "cuda/linear/operands.cuh"
#include "cuda/primitives/mma.cuh"
#include "cuda/primitives/shared_tile.cuh"

namespace fastinf::cuda {

inline constexpr int kSkinnyThreads = kSkinnyWarps * kWarpSize;
inline constexpr int kLaneRows = kBandRows / 8;

// Eight rows of four chunks, in which lane 4 row + chunk has its place. Neither two whole rows nor
// a column has a bank conflict.
FASTINF_DEVICE int swizzled(int lane) { return lane ^ lane / 8; }

// A lane's weights in a stage: for rows quad, quad + 8, ... of its band, chunk `slot` of its slice.
// They lie as Chunk[kLaneRows][warps][lanes], and any groups' scales behind them in the same
// order, a word for each chunk.
template <typename T, Encoding kEncoding>
class LaneWeights {
 public:
  // `column` is the lane's first.
  FASTINF_DEVICE LaneWeights(const Product& args, const TokenTile& tile, int band, int column)
      : args_(args),
        next_(band_row<T, kEncoding, kBandRows>(args, tile, band, quad_id())),
        features_left_(static_cast<int>(args.features) -
                       band * band_features(args.epilogue, kBandRows) - quad_id()) {
    next_.skip(column);
  }

  // Copies one stage, or zeros unless `valid`, and moves on by `depth` columns. The other rows are
  // found from the first, for pointers to all of them would not fit in the registers.
  FASTINF_DEVICE void copy_next(Chunk* stage, bool valid, int depth) {
    const bool gated = args_.epilogue.gated;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const bool partner = gated && r >= kLaneRows / 2;
      const int feature = 8 * r - (partner ? kBandRows / 2 : 0);
      const auto row = next_.below(feature + (partner ? static_cast<int>(args_.features) : 0));
      const bool exists = valid && feature < features_left_;
      copy_or_zero(stage + place(r), row.address(0), exists);
      if constexpr (kGrouped) copy_or_zero(scales(stage) + place(r), row.scale_word(), exists);
    }
    next_.skip(depth);
  }

  static FASTINF_DEVICE Codes<T, kEncoding> read(Chunk* stage, int r) {
    const Chunk bits = ptx::load_shared(stage + place(r));
    if constexpr (kEncoding == Encoding::kInt8Grouped) {  // a word has both of a slice's scales
      return {{bits}, scales(stage)[place(r)] >> quad_slot() / 2 * 16};
    } else if constexpr (kGrouped) {
      return {bits, scales(stage)[place(r)]};
    } else {
      return {bits};
    }
  }

  // The a operand for 16 of the warp's plain rows and 16 of its columns.
  static FASTINF_DEVICE Chunk load_a(Chunk* stage, int row_block, int column_block) {
    const int chunk = 2 * column_block + lane_id() / 16;
    return ptx::ldmatrix(stage +
                         place(2 * row_block + lane_id() / 8 % 2, lane_id() % 8 * 4 + chunk));
  }

 private:
  static constexpr bool kGrouped = kEncoding != Encoding::kPlain && kEncoding != Encoding::kInt8;

  static FASTINF_DEVICE int place(int r, int lane = lane_id()) {
    return r * kSkinnyThreads + warp_id() * kWarpSize + swizzled(lane);
  }
  static FASTINF_DEVICE uint32_t* scales(Chunk* stage) {
    return stage[kLaneRows * kSkinnyThreads].word;
  }

  const Product& args_;
  WeightRow<T, kEncoding> next_;
  int features_left_;
};

// The block's inputs in a stage, as Chunk[slices][kGroups][kPieces][8 tokens][4].
//
// A lane's chunk of weights faces kPieces adjacent chunks of each token, while a copy wants the
// lanes of a quad on adjacent chunks. Chunk 4 i + j of a token's slice lies at [i][token][j ^ i],
// swizzled, which keeps both the copy and the read clear of bank conflicts.
template <typename T, Encoding kEncoding, int kTokens>
class BlockInputs {
 public:
  static constexpr int kGroups = kTokens / 8, kPieces = Codes<T, kEncoding>::kColumns / 8;

  // A warp copies for one group of eight tokens, and a quad for one of those.
  FASTINF_DEVICE BlockInputs(const Product& args, const TokenTile& tile, int slices, int end)
      : slices_(slices) {
    const int token = tile.begin + warp_id() % kGroups * 8 + quad_id();
    row_ = row_of<T>(args.x, input_row(args, tile, token));
    end_ = token < tile.end ? end : 0;
  }

  // From the stage's first column. Inputs past the depth or the last token are zero.
  FASTINF_DEVICE void copy(Chunk* stage, int begin) const {
#pragma unroll 1
    for (int part = warp_id(); part < slices_ * kGroups; part += kSkinnyWarps) {
      const int first = begin + part / kGroups * skinny_slice_depth(kEncoding) + 8 * quad_slot();
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        copy_or_zero(at(stage, part, i, lane_id() ^ i), row_ + first + 32 * i,
                     first + 32 * i < end_);
      }
    }
  }

  // For token `quad` of a group: what faces columns 8 piece and on of the lane's weights.
  static FASTINF_DEVICE Packed<T> read(Chunk* stage, int slice, int group, int piece) {
    const int chunk = quad_slot() * kPieces + piece, i = chunk / 4;
    return {
        ptx::load_shared(at(stage, slice * kGroups + group, i, 4 * quad_id() + (chunk % 4 ^ i)))};
  }

  // For plain weights: words 0 and 1 are b for the first 16 columns, 2 and 3 for the rest.
  static FASTINF_DEVICE Chunk load_b(Chunk* stage, int slice, int group) {
    return ptx::ldmatrix(at(stage, slice * kGroups + group, 0, lane_id() % 8 * 4 + lane_id() / 8));
  }

 private:
  static FASTINF_DEVICE Chunk* at(Chunk* stage, int part, int i, int lane) {
    constexpr int kWeightChunks = skinny_weight_bytes(kEncoding) / sizeof(Chunk);
    return stage + kWeightChunks + (part * kPieces + i) * kWarpSize + swizzled(lane);
  }

  const T* row_;
  int slices_, end_;
};

template <int kTokens>
using Sums = float[kTokens / 8][kLaneRows / 2][4];

// A warp's part of a stage, from whole chunks, which is how codes are decoded and inputs are
// normalised. `prepare(x, group, piece)` does the latter.
template <typename T, Encoding kEncoding, int kTokens, typename Prepare>
FASTINF_DEVICE void multiply_chunks(Sums<kTokens>& sums, Chunk* stage, int slice, Prepare prepare) {
  using Inputs = BlockInputs<T, kEncoding, kTokens>;
  Codes<T, kEncoding> codes[kLaneRows];
#pragma unroll
  for (int r = 0; r < kLaneRows; ++r) codes[r] = LaneWeights<T, kEncoding>::read(stage, r);
#pragma unroll
  for (int p = 0; p < Inputs::kPieces; ++p) {
    Chunk rows[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) rows[r] = codes[r].halves(p);
#pragma unroll
    for (int g = 0; g < Inputs::kGroups; ++g) {
      const Packed<T> x = prepare(Inputs::read(stage, slice, g, p), g, p);
#pragma unroll
      for (int m = 0; m < kLaneRows / 2; ++m) {
        mma_chunks<T>(sums[g][m], rows[2 * m], rows[2 * m + 1], x.bits);
      }
    }
  }
}

// The same where neither is needed. ldmatrix fills registers in the order that mma takes them,
// which saves the moves that plain chunks would cost for each group of tokens.
template <typename T, int kTokens>
FASTINF_DEVICE void multiply_matrices(Sums<kTokens>& sums, Chunk* stage, int slice) {
  Chunk a[2][kLaneRows / 2];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    a[i / 2][i % 2] = LaneWeights<T, Encoding::kPlain>::load_a(stage, i % 2, i / 2);
  }
#pragma unroll
  for (int g = 0; g < kTokens / 8; ++g) {
    const Chunk b = BlockInputs<T, Encoding::kPlain, kTokens>::load_b(stage, slice, g);
#pragma unroll
    for (int k = 0; k < 2; ++k) {
#pragma unroll
      for (int m = 0; m < kLaneRows / 2; ++m) {
        mma<T>(sums[g][m], a[k][m], b.word[2 * k], b.word[2 * k + 1]);
      }
    }
  }
}

}  // namespace fastinf::cuda

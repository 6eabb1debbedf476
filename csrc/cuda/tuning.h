// The thresholds by which dispatch picks kernels and their shapes. They decide speed alone: any
// values in the ranges of tuning.cpp give right answers. Nothing is tuned at run time.
#pragma once

#include "ops/backend.h"

namespace fastinf::cuda {

// For the linear op on weights of one encoding.
struct LinearTuning {
  // With tensor cores: the most tokens for the GEMV, for the skinny GEMM, and for our own kernels
  // on a product that is large enough for cuBLAS.
  int gemv_tokens, skinny_tokens, blas_tokens;
  // Without them the GEMV runs once for each token, up to this many, sharing weights through L2.
  int cuda_core_tokens;

  // Each skinny block redoes every token's norm. For more tokens, a launch of its own is cheaper.
  int fused_norm_tokens;
  // Blocks for each SM that the skinny GEMM aims at, for up to 16 tokens and for more.
  int few_tokens_blocks, many_tokens_blocks;
  // A block takes enough rows that the inputs which it reads are under this share of its weights.
  int input_percent;
  // Blocks that share out the depth get at least this much, so that their merge stays short.
  int split_depth;
  // The length of a block's ring of copies, where shared memory allows.
  int stages;
};

struct Tuning {
  LinearTuning plain, int8, int4;
  // A product of fewer multiply-adds for each SM, in thousands, ends before the host could make the
  // extra launches that cuBLAS needs.
  int blas_kiloproducts;

  // Decode attention: fewer keys than this are quicker to walk than a merge across blocks is.
  int decode_split_keys;
  // Once the SMs are full, a sequence still gets a block for each this many keys, so that a long
  // one does not hold up the batch. Unused blocks cost time too, so an SM gets at most so many.
  int decode_long_split_keys, decode_max_blocks;

  // Flash attention: keys in a tile, 32 or 64, for heads of over 64 elements.
  int flash_tile_keys;
  // Up to this many new tokens a sequence, blocks share out a cache, with at least so many keys.
  int flash_split_rows, flash_split_keys;
  // From this length on, a plain prompt goes to torch's SDPA.
  int sdpa_rows;
};

// The kernels and the ways of launching that have a substitute. The self-check turns off one that
// fails its probe.
struct Switches {
  bool gemv = true, quantized_gemv = true, skinny_gemm = true, tiled_gemm = true, dequantize = true;
  bool decode_attention = true, flash_attention = true;
  bool dependent_launch = true, graphs = true;
};

struct DeviceProperties {
  int arch;  // of the code that runs: 80 where a newer GPU runs PTX made for sm_80
  int sm_count;
  int max_shared_bytes;  // for one block
  Tuning tuning;
  Switches enabled{};
};

// The table of this architecture, or else of the newest one before it.
Tuning tuning_for(int arch);

// The thresholds under names such as "int4.stages", and "sm_count".
Settings settings_of(DeviceProperties device);
// The names of the switches that are off.
std::vector<std::string> disabled_in(const DeviceProperties& device);
// Changes thresholds, and switches, whose values are 0 and 1. Throws std::invalid_argument for an
// unknown name or a value out of range.
DeviceProperties with_settings(DeviceProperties device, const Settings& changes);

}  // namespace fastinf::cuda

#include "cuda/tuning.h"

#include "cuda/dispatch.h"

namespace fastinf::cuda {
namespace {

constexpr int kNever = 1 << 30;

// Reasoned from the machine code and from an H100's data sheet. None of it is measured.
constexpr Tuning kDefaults = {
    .plain = {.gemv_tokens = 1,
              .skinny_tokens = 128,
              .blas_tokens = 64,
              .cuda_core_tokens = 4,
              .fused_norm_tokens = 16,
              .few_tokens_blocks = 1,
              .many_tokens_blocks = 1,
              .input_percent = 100,
              .split_depth = 512,
              .stages = 4},
    // Quantised weights use our kernels for more tokens, as cuBLAS needs them dequantised first.
    // Decoding them takes instructions, so SMs want more warps and blocks have less for a norm.
    .int8 = {.gemv_tokens = 1,
             .skinny_tokens = 128,
             .blas_tokens = 512,
             .cuda_core_tokens = 16,
             .fused_norm_tokens = 8,
             .few_tokens_blocks = 2,
             .many_tokens_blocks = 1,
             .input_percent = 125,
             .split_depth = 512,
             .stages = 4},
    .int4 = {.gemv_tokens = 1,
             .skinny_tokens = 128,
             .blas_tokens = 512,
             .cuda_core_tokens = 16,
             .fused_norm_tokens = 8,
             .few_tokens_blocks = 2,
             .many_tokens_blocks = 1,
             .input_percent = 100,
             .split_depth = 1024,
             .stages = 4},
    .blas_kiloproducts = 10'000,
    .decode_split_keys = 512,
    .decode_long_split_keys = 2048,
    .decode_max_blocks = 16,
    .flash_tile_keys = 64,
    .flash_split_rows = 64,
    .flash_split_keys = 512,
    .sdpa_rows = 4096,
};

// Where each architecture departs from the defaults. `ci/gpu-check tune` prints an entry.
//
// With 100 KB of shared memory or less, an SM holds two flash blocks only with tiles of 32 keys.
// SDPA has faster instructions than mma.sync from sm_90 on.
const std::map<int, Settings> kTables = {
    {75, {{"flash_tile_keys", 32}, {"sdpa_rows", kNever}}},
    {80, {{"sdpa_rows", kNever}}},
    {86, {{"flash_tile_keys", 32}, {"sdpa_rows", kNever}}},
    {90, {}},
    {100, {}},
    {120, {{"flash_tile_keys", 32}}},
};

constexpr std::pair<const char*, bool Switches::*> kSwitches[] = {
    {"gemv", &Switches::gemv},
    {"quantized_gemv", &Switches::quantized_gemv},
    {"skinny_gemm", &Switches::skinny_gemm},
    {"tiled_gemm", &Switches::tiled_gemm},
    {"dequantize", &Switches::dequantize},
    {"decode_attention", &Switches::decode_attention},
    {"flash_attention", &Switches::flash_attention},
    {"dependent_launch", &Switches::dependent_launch},
    {"graphs", &Switches::graphs},
};

// Calls visit(name, value, least, most) for each setting.
template <typename Visit>
void for_each_setting(DeviceProperties& device, Visit visit) {
  const auto visit_linear = [&](const std::string& prefix, Encoding encoding,
                                LinearTuning& linear) {
    visit(prefix + "gemv_tokens", linear.gemv_tokens, 0, 16);
    visit(prefix + "skinny_tokens", linear.skinny_tokens, 0, 1024);
    visit(prefix + "blas_tokens", linear.blas_tokens, 1, kNever);
    visit(prefix + "cuda_core_tokens", linear.cuda_core_tokens, 1, 64);
    visit(prefix + "fused_norm_tokens", linear.fused_norm_tokens, 0, skinny_norm_tokens(encoding));
    visit(prefix + "few_tokens_blocks", linear.few_tokens_blocks, 1, 8);
    visit(prefix + "many_tokens_blocks", linear.many_tokens_blocks, 1, 8);
    visit(prefix + "input_percent", linear.input_percent, 1, 10'000);
    visit(prefix + "split_depth", linear.split_depth, 32, kNever);
    visit(prefix + "stages", linear.stages, 2, kSkinnyMaxStages);
  };
  Tuning& tuning = device.tuning;
  visit("sm_count", device.sm_count, 1, 4096);
  visit_linear("plain.", Encoding::kPlain, tuning.plain);
  visit_linear("int8.", Encoding::kInt8, tuning.int8);
  visit_linear("int4.", Encoding::kInt4, tuning.int4);
  visit("blas_kiloproducts", tuning.blas_kiloproducts, 0, kNever);
  visit("decode_split_keys", tuning.decode_split_keys, 16, 1 << 20);
  visit("decode_long_split_keys", tuning.decode_long_split_keys, 16, 1 << 20);
  visit("decode_max_blocks", tuning.decode_max_blocks, 0, 256);
  visit("flash_tile_keys", tuning.flash_tile_keys, 32, 64);
  visit("flash_split_rows", tuning.flash_split_rows, 0, kFlashSplitRows);
  visit("flash_split_keys", tuning.flash_split_keys, 16, 1 << 20);
  visit("sdpa_rows", tuning.sdpa_rows, 2, kNever);
}

}  // namespace

Tuning tuning_for(int arch) {
  return with_settings({arch, 1, 0, kDefaults}, std::prev(kTables.upper_bound(arch))->second)
      .tuning;
}

Settings settings_of(DeviceProperties device) {
  Settings settings;
  for_each_setting(device,
                   [&](const std::string& name, int value, int, int) { settings[name] = value; });
  return settings;
}

std::vector<std::string> disabled_in(const DeviceProperties& device) {
  std::vector<std::string> names;
  for (const auto& [name, member] : kSwitches) {
    if (!(device.enabled.*member)) names.push_back(name);
  }
  return names;
}

DeviceProperties with_settings(DeviceProperties device, const Settings& changes) {
  using std::to_string;
  Settings left = changes;
  const auto apply = [&](const std::string& name, auto& setting, int least, int most) {
    const auto change = left.extract(name);
    if (!change) return;
    const int value = change.mapped();
    if (value < least || value > most) {
      throw std::invalid_argument(name + " is " + to_string(value) + ", expected " +
                                  to_string(least) + " to " + to_string(most));
    }
    setting = value;
  };
  for_each_setting(device, apply);
  for (const auto& [name, member] : kSwitches) apply(name, device.enabled.*member, 0, 1);
  if (!left.empty()) throw std::invalid_argument("there is no threshold " + left.begin()->first);
  return device;
}

}  // namespace fastinf::cuda

// Holds each instruction set that the processor reports against the portable kernels, which the op
// suite holds against float64. It needs no Python, and so runs under qemu-user.
//
// The arguments are the instruction sets that must be reported, best first.
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <functional>
#include <random>

#include "cpu/backend.h"

namespace fastinf {
namespace {

struct alignas(64) Line {
  char bytes[64];
};

// One op's operands. Two trials draw the same ones.
class Trial {
 public:
  Trial(const Backend& backend, DType dtype) : dtype(dtype), backend_(backend) {}

  template <typename T>
  T* zeros(int64_t count) {
    return reinterpret_cast<T*>(memory_.emplace_back(count * sizeof(T) / 64 + 1).data());
  }

  int draw(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // Multiples of `unit`, with 127 of them in every group, so that eight bits hold a row exactly.
  Matrix matrix(int64_t rows, int64_t columns, float unit) {
    char* data = zeros<char>(rows * columns * size_of(dtype));
    for (int64_t i = 0; i < rows * columns; ++i) {
      const float value = unit * (i % columns % kGroupColumns == 0 ? 127 : draw(-127, 127));
      const auto bits = std::bit_cast<uint32_t>(value);
      std::memcpy(data + i * size_of(dtype),
                  reinterpret_cast<const char*>(&bits) + 4 - size_of(dtype), size_of(dtype));
    }
    return {data, columns};
  }

  Weight weight(int64_t rows, int64_t depth, Encoding encoding) {
    const Matrix plain = matrix(rows, depth, 0x1p-10f);
    if (encoding == Encoding::kPlain) return {plain};
    const int64_t groups = (depth + kGroupColumns - 1) / kGroupColumns;
    const int64_t stride = groups * kGroupColumns / (has_nibbles(encoding) ? 2 : 1);
    char* bytes = zeros<char>(rows * stride);
    uint16_t* scales = zeros<uint16_t>(2 * rows * groups);
    const Weight codes{{bytes, stride}, encoding, scales};
    if (encoding == Encoding::kInt8 || encoding == Encoding::kInt4) {
      run(QuantizeArgs{dtype, rows, depth, codes, plain});
      return codes;
    }
    // Scales of about 2^-10, as bfloat16 or float16. Every other is -2^-7, as an offset would be.
    const auto [scale, offset] =
        encoding == Encoding::kMxfp4 ? std::pair{0x3a80, 0xbc00} : std::pair{0x1400, 0xa000};
    for (int64_t i = 0; i < rows * stride; ++i) bytes[i] = draw(-128, 127);
    for (int64_t i = 0; i < 2 * rows * groups; ++i)
      scales[i] = (i % 2 ? offset : scale) + draw(0, 127);
    return codes;
  }

  void run(const Op& op) {
    const ScratchSize size = backend_.scratch_size(op);
    char* scratch = static_cast<char*>(std::memset(zeros<char>(size.bytes), 0xff, size.bytes));
    backend_.run(op, {.scratch = scratch, .counters = zeros<int32_t>(size.counters)});
  }

  std::vector<float> values(Matrix matrix, int64_t rows) const {
    std::vector<float> found(rows * matrix.stride);
    for (size_t i = 0; i < found.size(); ++i) {
      std::memcpy(reinterpret_cast<char*>(&found[i]) + 4 - size_of(dtype),
                  static_cast<char*>(matrix.data) + i * size_of(dtype), size_of(dtype));
    }
    return found;
  }

  const DType dtype;  // float32 or bfloat16

 private:
  const Backend& backend_;
  std::mt19937 random_;
  std::vector<std::vector<Line>> memory_;
};

std::vector<float> linear(Trial& trial, Encoding encoding, int tokens, int features, int depth) {
  const bool gated = features % 2;
  const LinearArgs args{
      trial.dtype,
      tokens,
      features,
      depth,
      trial.matrix(tokens, features, 0),
      trial.matrix(tokens, depth, 0x1p-6f),
      trial.weight((1 + gated) * features, depth, encoding),
      {},
      {trial.matrix(1, 2 * features, 0x1p-6f).data, Activation::kSilu, gated, {}}};
  trial.run(args);
  return trial.values(args.out, tokens);
}

std::vector<float> experts(Trial& trial, Encoding encoding, int tokens) {
  ExpertsArgs args{};
  args.dtype = trial.dtype, args.tokens = tokens, args.hidden = 72, args.inner = 40;
  args.experts = 4, args.top_k = 2, args.activation = Activation::kSilu;
  args.out = trial.matrix(tokens, 72, 0), args.x = trial.matrix(tokens, 72, 0x1p-6f);
  args.logits = trial.matrix(tokens, 4, 0x1p-6f);
  args.into = trial.weight(4 * 2 * 40, 72, encoding),
  args.down = trial.weight(4 * 72, 40, encoding);
  trial.run(args);
  return trial.values(args.out, tokens);
}

std::vector<float> lora(Trial& trial, int tokens) {
  constexpr int kRows = 150, kDepth = 77, kRank = 7;
  const LoraTerm term{trial.matrix(kRank, kDepth, 0x1p-10f).data,
                      trial.matrix(kRows - 9, kRank, 0x1p-6f).data,
                      5,
                      kRows - 9,
                      0,
                      kRank,
                      0.5f,
                      false};
  const LoraArgs args{trial.dtype,
                      tokens,
                      kRows,
                      kDepth,
                      trial.matrix(tokens, kRows, 0),
                      trial.matrix(tokens, kDepth, 0x1p-6f),
                      {},
                      nullptr,
                      &term,
                      1,
                      2 * kLoraRankStep,
                      nullptr};
  trial.run(args);
  return trial.values(args.out, tokens);
}

// A prompt of 101 tokens, and then `rows` more.
std::vector<float> attention(Trial& trial, bool int8, int rows, int head_dim, int window) {
  constexpr int kPrompt = 101, kGroup = 3;
  const int64_t stride = int8 ? (head_dim + 7) / 8 * 8 + 8 : head_dim, slots = kPrompt + rows;
  const KvLayer cache{
      trial.zeros<float>(slots * stride), trial.zeros<float>(slots * stride), 0, 0, stride, 30};
  std::vector<float> found;
  for (const Sequence sequence : {Sequence{0, kPrompt, 0, 0}, Sequence{0, rows, kPrompt, 0}}) {
    const auto heads = [&](int count) {
      const Matrix all = trial.matrix(sequence.rows, count * head_dim, 0x1p-6f);
      return Heads{all.data, all.stride, 0, head_dim};
    };
    AttentionArgs args{};
    args.dtype = trial.dtype, args.tokens = args.max_rows = sequence.rows;
    args.kv_heads = 1, args.group = kGroup, args.head_dim = head_dim;
    args.out = trial.matrix(sequence.rows, kGroup * head_dim, 0);
    args.q = heads(kGroup), args.k = heads(1), args.v = heads(1);
    args.sequences = &sequence, args.sequence_count = 1;
    args.cache = &cache, args.cache_int8 = int8;
    args.causal = true, args.window = window, args.scale = 0.2f;
    trial.run(args);
    for (const float value : trial.values(args.out, sequence.rows)) found.push_back(value);
  }
  return found;
}

struct Case {
  std::string name;
  float tolerance;  // in float32, as a share of the largest value
  std::function<std::vector<float>(Trial&)> run;
};

std::vector<Case> every_case() {
  const auto name = [](std::string op, auto... numbers) {
    return ((op += " " + std::to_string(static_cast<int>(numbers))), ...);
  };
  std::vector<Case> cases;
  for (const Encoding encoding : {Encoding::kPlain, Encoding::kInt8, Encoding::kInt4,
                                  Encoding::kInt8Grouped, Encoding::kInt4Fp16, Encoding::kMxfp4}) {
    for (const int tokens : {1, 2, 3, 4, 5, 6, 7, 12, 13, 41}) {
      for (const auto& [features, depth] : {std::pair{13, 1}, {30, 77}, {7, 1190}, {4, 8300}}) {
        cases.push_back({name("linear", encoding, tokens, features, depth), 1e-5f,
                         [=](Trial& t) { return linear(t, encoding, tokens, features, depth); }});
      }
    }
    // The second product's input is not exact in eight bits.
    for (const int tokens : {1, 60}) {
      cases.push_back({name("experts", encoding, tokens),
                       encoding == Encoding::kPlain ? 1e-5f : 0.02f,
                       [=](Trial& t) { return experts(t, encoding, tokens); }});
    }
  }
  for (const int tokens : {1, 29}) {
    cases.push_back({name("lora", tokens), 1e-5f, [=](Trial& t) { return lora(t, tokens); }});
  }
  for (const bool int8 : {false, true}) {
    for (const auto& [rows, head_dim, window] :
         {std::tuple{1, 64, 0}, {1, 21, 30}, {23, 64, 30}, {9, 37, 0}}) {
      cases.push_back({name("attention", int8, rows, head_dim, window), 1e-5f,
                       [=](Trial& t) { return attention(t, int8, rows, head_dim, window); }});
    }
  }
  return cases;
}

int count_failures(const std::vector<std::string>& names) {
  const auto portable = cpu::make_backend("portable16");
  int failures = 0;
  for (const Case& each : every_case()) {
    for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
      Trial reference(*portable, dtype);
      const std::vector<float> expected = each.run(reference);
      float peak = 0;
      for (const float value : expected) peak = std::max(peak, std::abs(value));
      const float allowed = peak * (each.tolerance + (dtype == DType::kBFloat16 ? 0x1p-7f : 0));
      for (const std::string& name : names) {
        const auto backend = cpu::make_backend(name);
        Trial trial(*backend, dtype);
        const std::vector<float> found = each.run(trial);
        int wrong = peak == 0;
        for (size_t i = 0; i < found.size(); ++i)
          wrong += !(std::abs(found[i] - expected[i]) <= allowed);
        if (wrong == 0) continue;
        std::printf("%s, dtype %d, %s: %d of %zu values are wrong\n", name.c_str(),
                    static_cast<int>(dtype), each.name.c_str(), wrong, found.size());
        ++failures;
      }
    }
  }
  return failures;
}

}  // namespace
}  // namespace fastinf

int main(int count, char** arguments) {
  const std::vector<std::string> names = fastinf::cpu::instruction_sets();
  if (names != std::vector<std::string>(arguments + 1, arguments + count)) {
    for (const std::string& name : names) std::printf("%s ", name.c_str());
    std::puts("are reported, which is not what was expected");
    return 1;
  }
  const int failures = fastinf::count_failures({names.front()});
  std::printf("%s: %d failures\n", names.front().c_str(), failures);
  return failures > 0;
}

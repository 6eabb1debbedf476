// The ops that a step runs once for each token: the rotary table, the embedding, and `advance`.
#include "cpu/kernels/tokens.h"

#include "cpu/kernels/argmax.h"
#include "cpu/kernels/weights.h"
#include "cpu/threads.h"

namespace fastinf::cpu::FASTINF_ISA {
namespace {

template <typename T>
void embed_row(const EmbedArgs& args, int64_t token) {
  const auto read = [&](const Lookup& lookup, int64_t i, int lanes) {
    const int64_t id = lookup.ids ? lookup.ids[token] : token;
    if (id < 0 || id >= lookup.rows) return splat(__builtin_nanf(""));
    if (lookup.table.encoding == Encoding::kPlain) {
      return load(row_of<T>(lookup.table, id) + i, lanes);
    }
    const WeightRow row = WeightLayout(lookup.table, args.dtype, args.width).at(id);
    return round<T>(load_codes(lookup.table.encoding, row, i));
  };
  // An empty table has no address, but its ids are all outside it.
  const auto given = [](const Lookup& lookup) { return lookup.table.data || lookup.ids; };
  T* out = row_of<T>(args.out, token);
  for_lanes(args.width, [&](int64_t i, int lanes) {
    Vec sum = read(args.words, i, lanes) * args.scale;
    if (given(args.types)) sum = round<T>(sum) + read(args.types, i, lanes);
    if (given(args.positions)) sum = round<T>(sum) + read(args.positions, i, lanes);
    store(out + i, sum, lanes);
  });
}

template <typename T>
void advance_row(const AdvanceArgs& args, int64_t row) {
  int64_t& token = args.tokens[row];
  if (args.lengths[row] != 0) {
    token = args.pad_id;
  } else {
    if (args.scores.data) token = argmax(row_of<T>(args.scores, row), args.vocabulary);
    for (int i = 0; i < args.stop_count; ++i) {
      if (token == args.stop_ids[i]) args.lengths[row] = args.step + 1;
    }
  }
  args.history[row * args.history_stride + args.step] = token;
  ++args.positions[row];
  ++args.sequences[row].cached;
}

}  // namespace

// Angles reach millions of radians, which takes the C library's exact argument reduction.
void rotary_table(const RotaryTableArgs& args) {
  constexpr int64_t kWorkPerPair = 32;
  parallel_rows(args.tokens, args.pairs * kWorkPerPair, [&](int64_t token) {
    float* row = args.table + token * 2 * args.pairs;
    for (int pair = 0; pair < args.pairs; ++pair) {
      const int64_t position =
          args.positions[(args.axes ? args.axes[pair] * args.tokens : 0) + token];
      const float angle = static_cast<float>(position) * args.frequencies[pair];
      row[pair] = args.scale * __builtin_cosf(angle);
      row[args.pairs + pair] = args.scale * __builtin_sinf(angle);
    }
  });
}

void embed(const EmbedArgs& args) {
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.tokens, args.width, [&](int64_t token) { embed_row<T>(args, token); });
  });
}

void advance(const AdvanceArgs& args) {
  with_dtype(args.dtype, [&]<typename T>() {
    parallel_rows(args.batch, args.vocabulary, [&](int64_t row) { advance_row<T>(args, row); });
  });
}

}  // namespace fastinf::cpu::FASTINF_ISA

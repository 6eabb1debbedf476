#include "ptx/interpreter/counters.h"

namespace ptx {
namespace {

constexpr u32 kBanks = 32, kBankBytes = 4;

// "@%p1 ld.shared.v4.u32 ..." gives "ld".
std::string opcode_of(std::string_view text) {
  if (text.starts_with('@')) text.remove_prefix(text.find_first_of(" \t"));
  text.remove_prefix(text.find_first_not_of(" \t"));
  return std::string(text.substr(0, text.find('.')));
}

}  // namespace

AccessCounter::AccessCounter(const Kernel& kernel, Counters& counters)
    : kernel_(kernel), counters_(counters), tallies_(kernel.code.size()) {
  counters.watched_bytes.resize(counters.watched.size());
}

AccessCounter::Tally& AccessCounter::tally_of(const Warp& w, u32 size) {
  Tally& tally = tallies_[w.current - kernel_.code.data()];
  tally.size = std::max(tally.size, size);
  return tally;
}

void AccessCounter::global(const Warp& w, u64 address, u32 size, bool writes) {
  tally_of(w, size).global_bytes += size;
  for (size_t i = 0; !writes && i < counters_.watched.size(); ++i) {
    const auto [begin, end] = counters_.watched[i];
    if (begin <= address && address < end) counters_.watched_bytes[i] += size;
  }
}

// The banks serve 128 bytes at once: a warp's words, half a warp's pairs, or eight lanes' chunks.
void AccessCounter::shared(const Warp& w, u32 lane, u32 offset, u32 size) {
  Tally* tally = &tally_of(w, size);
  const u32 together = kBanks * kBankBytes / size;
  const bool continues = tally == open_ && &w == warp_ && lane > last_lane_ &&
                         lane / together == last_lane_ / together;
  if (!continues) count_passes();
  open_ = tally;
  warp_ = &w;
  last_lane_ = lane;
  for (u32 at = offset; at < offset + size; at += kBankBytes) words_.push_back(at / kBankBytes);
}

// A bank gives one word in a pass, to all the lanes that want it.
void AccessCounter::count_passes() {
  if (words_.empty()) return;
  std::ranges::sort(words_);
  words_.erase(std::unique(words_.begin(), words_.end()), words_.end());
  int passes[kBanks] = {};
  for (const u32 word : words_) ++passes[word % kBanks];
  open_->shared_accesses += 1;
  open_->bank_conflicts += std::ranges::max(passes) - 1;
  words_.clear();
}

void AccessCounter::finish() {
  count_passes();
  for (size_t i = 0; i < tallies_.size(); ++i) {
    const Tally& tally = tallies_[i];
    if (!tally.size) continue;
    const std::string key = opcode_of(kernel_.origins[i].text) + "." + std::to_string(tally.size);
    if (tally.global_bytes) counters_.global_bytes[key] += tally.global_bytes;
    if (!tally.shared_accesses) continue;
    counters_.shared_accesses[key] += tally.shared_accesses;
    counters_.bank_conflicts[key] += tally.bank_conflicts;
  }
}

}  // namespace ptx

// Splits PTX into words and single marks. A word keeps its dots: "ld.global.u32".
#pragma once

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <utility>

#include "ptx/interpreter/ptx.h"

namespace ptx {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) { next(); }

  // Empty at the end of the text.
  std::string_view peek() const { return token_; }

  std::string_view next() {
    skip_spaces_and_comments();
    const size_t first = at_;
    while (at_ < text_.size() && (is_letter(text_[at_]) || is_at("::"))) {
      at_ += text_[at_] == ':' ? 2 : 1;
    }
    if (at_ == first && at_ < text_.size()) ++at_;
    return std::exchange(token_, text_.substr(first, at_ - first));
  }

  bool accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) throw Fault("cannot parse: " + std::string(text_.substr(position(), 60)));
  }

  uint64_t number() { return std::strtoull(next().data(), nullptr, 0); }

  void skip_line() {
    at_ = end_of_line(position());
    next();
  }

 private:
  static bool is_letter(unsigned char c) {
    return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
  }

  bool is_at(std::string_view mark) const { return text_.substr(at_).starts_with(mark); }
  size_t position() const { return token_.data() - text_.data(); }
  size_t end_of_line(size_t from) const { return std::min(text_.find('\n', from), text_.size()); }

  void skip_spaces_and_comments() {
    while (at_ < text_.size() && (std::isspace(text_[at_] & 0xff) || is_at("//"))) {
      at_ = text_[at_] == '/' ? end_of_line(at_) : at_ + 1;
    }
  }

  std::string_view text_, token_;
  size_t at_ = 0;
};

}  // namespace ptx

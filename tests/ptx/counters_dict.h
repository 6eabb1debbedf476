#pragma once

#include <pybind11/stl.h>

#include "ptx/interpreter/ptx.h"

namespace ptx {

// The counters as Python sees them.
inline pybind11::dict to_dict(const Counters& counters) {
  using namespace pybind11::literals;
  return pybind11::dict(
      "watched_bytes"_a = counters.watched_bytes, "global_bytes"_a = counters.global_bytes,
      "shared_accesses"_a = counters.shared_accesses, "bank_conflicts"_a = counters.bank_conflicts);
}

}  // namespace ptx

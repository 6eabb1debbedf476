#pragma once

#include "ops/types.h"

namespace fastinf {

// out[r][c] = x[r][order[c]]: the input of a weight whose columns are stored in another order, as
// GPTQ's act-order leaves them. `out` is not `x`.
struct GatherArgs {
  DType dtype;
  int64_t rows, width;
  Matrix out, x;
  const int32_t* order;  // [width], trusted
};

}  // namespace fastinf

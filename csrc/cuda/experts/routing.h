// What the kernels of the experts op hand one another, in scratch.
//
// Each of a token's choices gets a slot: a row of the two products. An expert's slots are adjacent
// and in the order of their tokens, unless each slot is a tile of its own and needs no sorting.
#pragma once

#include "cuda/dispatch.h"

namespace fastinf::cuda {

inline constexpr int kRouteBlockTokens = 32;

struct alignas(16) Choice {
  int32_t expert, slot;
  float share;
};

struct Routing {
  Choice* choices;                     // [tokens, top_k], the largest logit first
  int32_t* sources;                    // [slots]: each slot's token
  TokenTile *into_tiles, *down_tiles;  // [tile_count]: they differ in `first_row` alone
  int32_t* counts;                     // [experts, blocks of kRouteBlockTokens]
  int tile_tokens, tile_count;
};

}  // namespace fastinf::cuda

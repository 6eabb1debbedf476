// Finds races, whatever order the threads ran in.
#pragma once

#include "ptx/interpreter/machine.h"

namespace ptx {

void start_watching_launch(Block& block);
void start_watching_block(Block& block);

// The marks that launches which may still run have left on an allocation, or null.
GlobalMarks* find_marks(const Allocation& allocation);

// Each fails if the access races with an earlier one, and otherwise leaves its mark.
void watch_shared(Warp& w, u32 lane, u32 offset, u32 size, Access access);
void watch_global(Warp& w, u32 lane, u64 address, u32 size, Access access);

// Whether a thread has written to the shared address since the last fence.proxy.async.
bool is_unfenced(const Block& block, u32 address);

}  // namespace ptx

// Tiles of 16-bit elements in shared memory: filled asynchronously, read as mma operands.
#pragma once

#include "cuda/primitives/threads.cuh"

namespace fastinf::cuda {

// On sm_75 a copy goes through registers and is complete at once.
FASTINF_DEVICE void copy_or_zero(Chunk* shared, const void* global, bool valid) {
  if (ptx::arch() >= 80) {
    ptx::cp_async(shared, global, valid);
  } else {
    ptx::store_shared(shared, valid ? ptx::load_global(global) : Chunk{});
  }
}

FASTINF_DEVICE void commit_copies() {
  if (ptx::arch() >= 80) ptx::cp_async_commit();
}

// Afterwards the block sees all its copies but the `kPending` latest groups.
template <int kPending>
FASTINF_DEVICE void await_copies() {
  if (ptx::arch() >= 80) ptx::cp_async_wait<kPending>();
  ptx::sync_block();
}

// Chunk c of row r lies at c ^ (r % 8), so eight chunks along a row or down a column fall in
// eight different groups of banks.
template <int kRowChunks>
struct SharedTile {
  static_assert(kRowChunks % 8 == 0);
  Chunk* chunks;

  FASTINF_DEVICE Chunk* at(int row, int chunk) const {
    return chunks + row * kRowChunks + (chunk ^ (row & 7));
  }

  // The loads below take the 16x16 block at (16 * row_block, 16 * column_block).

  FASTINF_DEVICE Chunk load_a(int row_block, int column_block) const {
    return ptx::ldmatrix(in_block(row_block, column_block, lane_id() % 16, lane_id() / 16));
  }

  // Rows are n. Words 0 and 1 are b for the first eight rows, 2 and 3 for the rest.
  FASTINF_DEVICE Chunk load_b(int row_block, int column_block) const {
    const int row = lane_id() % 8 + lane_id() / 16 * 8;
    return ptx::ldmatrix(in_block(row_block, column_block, row, lane_id() / 8 % 2));
  }

  // Rows are k. Words 0 and 1 are b for the first eight columns, 2 and 3 for the rest.
  FASTINF_DEVICE Chunk load_b_transposed(int row_block, int column_block) const {
    return ptx::ldmatrix_transposed(
        in_block(row_block, column_block, lane_id() % 16, lane_id() / 16));
  }

 private:
  // `at`, arranged so that all but four lane-dependent offsets fold into the instruction.
  FASTINF_DEVICE Chunk* in_block(int row_block, int column_block, int row, int chunk) const {
    return at(row, column_block % 4 * 2 + chunk) + row_block * 16 * kRowChunks +
           column_block / 4 * 8;
  }
};

}  // namespace fastinf::cuda

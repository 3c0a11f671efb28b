// A team is the threads of a block that share a row: those whose numbers differ only in the bits of `mask`.
// With `parts` above 1, that many blocks share the row too, and launch `phase` runs only the loop of that number.
struct Teams { i64 members, member_shift, rows_per_block, row_shift, parts, phase; };

// Combines the values of a team, in a fixed order. Every thread of the block must call it, and gets its team's result.
template <class Op, class T> DEVICE T across_team(T x, int mask) {
    const int thread = threadIdx.x;
#pragma unroll
    for (int bit = 1; bit < WARP; bit *= 2) {
        if (mask & bit) {
            const T other = T(__shfl_xor_sync(~0u, +x, bit));
            // Both must join in the same order, or they could disagree about the sign of a zero.
            x = Op::join(thread & bit ? other : x, thread & bit ? x : other);
        }
    }
    const int warps = mask & -WARP;
    if (warps) {
        __shared__ T board[BLOCK];
        board[thread] = x;
        __syncthreads();
        x = board[thread & ~warps];
        const int step = warps & -warps;
#pragma unroll 1
        for (int other = step; other <= warps; other += step) x = Op::join(x, board[(thread & ~warps) + other]);
        __syncthreads();
    }
    return x;
}

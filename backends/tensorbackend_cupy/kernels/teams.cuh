// A team is the threads of a block that share a row: those whose numbers differ only in the bits of `mask`.
// With `parts` above 1, that many blocks share the row too, and launch `phase` runs only the loop of that number.
struct Teams { i64 members, member_shift, rows_per_block, row_shift, parts, phase; };

// A LARGE_ENTRY runs one team in a block, of any number of threads that is a power of two from WARP on.
#define LARGE_ENTRY extern "C" __global__ __launch_bounds__(WARP * WARP, 1)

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

// The same for a team that is the whole block. Each warp joins the results of all the warps.
template <class Op, class T> DEVICE T across_block(T x) {
    __shared__ T board[WARP];
    const int thread = threadIdx.x, warps = blockDim.x / WARP;
    x = across_team<Op>(x, WARP - 1);
    if (thread % WARP == 0) board[thread / WARP] = x;
    __syncthreads();
    x = board[thread & (warps - 1)];
    __syncthreads();
    return across_team<Op>(x, (warps - 1) & (WARP - 1));
}

// Moves `count` neighbouring elements, at most N, between global and padded shared memory. The whole block takes part.
template <class T, int PARTS, int N> struct Stage {
    enum { SIZE = sizeof(T) * PARTS, LANES = 16 / SIZE, STEPS = (N + BLOCK * LANES - 1) / (BLOCK * LANES) };
    Pack<T, PARTS> elements[N + N / WARP];

    DEVICE char* at(int slot) { return (char*)&elements[padded(slot)]; }

    DEVICE void fill(const char* from, int count) {
        // All the loads come first, so that they are in flight together.
        Pack<T, PARTS * LANES> packs[STEPS] = {};
#pragma unroll
        for (int n = 0; n < STEPS; ++n) {
            const int first = (n * BLOCK + threadIdx.x) * LANES;
            if (first < count) packs[n] = load<T, PARTS, LANES>(from + first * SIZE, least<int>(LANES, count - first));
        }
#pragma unroll
        for (int n = 0; n < STEPS; ++n) {
            const int first = (n * BLOCK + threadIdx.x) * LANES;
            if (first >= count) break;
            T* parts = (T*)at(first);  // A chunk never holds a word of padding.
#pragma unroll
            for (int k = 0; k < PARTS * LANES; ++k) parts[k] = packs[n].part[k];
        }
    }

    DEVICE void drain(char* to, int count) {
#pragma unroll 1
        for (int first = threadIdx.x * LANES; first < count; first += BLOCK * LANES) {
            const int kept = least<int>(LANES, count - first);
            const T* parts = (const T*)at(first);
            Pack<T, PARTS * LANES> pack;
#pragma unroll
            for (int k = 0; k < PARTS * LANES; ++k) pack.part[k] = k / PARTS < kept ? parts[k] : T(0);
            store<T, PARTS, LANES>(to + first * SIZE, pack, kept);
        }
    }
};

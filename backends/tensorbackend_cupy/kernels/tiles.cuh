constexpr int PER_THREAD = 4;
constexpr int TILE = BLOCK * PER_THREAD;

// A word of padding for each warp's worth puts the elements of a column in different banks.
DEVICE int padded(int slot) { return slot + slot / WARP; }

// A place holds everything that is linear in the position: these three, then byte offsets, then indices.
// A tile may reach past the end of two axes, and the CUT figures are the position along those.
enum { CUT_A, CUT_B, SLOT };
template <class I, int FIGURES> struct Place { I at[FIGURES]; };

// Points in some order: for each axis, fastest first, its extent and what one step along it adds to each figure.
template <int RANK, int FIGURES> struct Walk {
    i64 count, rank;
    struct { Divisor by; i64 step[FIGURES]; } axis[RANK];
};

// The places of a walk's points `first`, `first + BLOCK` and so on. Past the end of the walk, they are inside no tile.
// They are found together, because fetching an axis takes longer than using it.
template <class I, int RANK, int FIGURES, int N>
DEVICE void locate(const Walk<RANK, FIGURES>& walk, int first, Place<I, FIGURES> (&places)[N]) {
    int rest[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
        rest[n] = first + n * BLOCK;
        places[n] = {};
        if (rest[n] >= int(walk.count)) places[n].at[CUT_A] = TILE;
    }
#pragma unroll 1
    for (int a = 0; a < int(walk.rank); ++a) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const int digit = take_digit(rest[n], walk.axis[a].by);
#pragma unroll
            for (int f = 0; f < FIGURES; ++f) places[n].at[f] += digit * I(walk.axis[a].step[f]);
        }
    }
}

// How much of a tile lies within the two cut axes.
struct Room {
    int a, b;
    template <class I, int FIGURES> DEVICE bool holds(const Place<I, FIGURES>& place) const {
        return int(place.at[CUT_A]) < a && int(place.at[CUT_B]) < b;
    }
};

template <class I, int FIGURES> DEVICE Room room_from(const Place<I, FIGURES>& corner, const i64* extents) {
    return {int(least<I>(I(extents[CUT_A]) - corner.at[CUT_A], TILE)),
            int(least<I>(I(extents[CUT_B]) - corner.at[CUT_B], TILE))};
}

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

// The place of a walk's point `number`. Past the end of the walk, it is inside no tile.
template <class I, int RANK, int FIGURES> DEVICE Place<I, FIGURES> locate(const Walk<RANK, FIGURES>& walk, int number) {
    Place<I, FIGURES> place = {};
    int rest = number;
#pragma unroll 1
    for (int a = 0; a < int(walk.rank); ++a) {
        const int digit = take_digit(rest, walk.axis[a].by);
#pragma unroll
        for (int n = 0; n < FIGURES; ++n) place.at[n] += digit * I(walk.axis[a].step[n]);
    }
    if (number >= int(walk.count)) place.at[CUT_A] = TILE;
    return place;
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

constexpr int PER_THREAD = 4;
constexpr int TILE = BLOCK * PER_THREAD;

// A place holds everything that is linear in the position: these three, then byte offsets, then indices.
// A tile may reach past the end of two axes, and the CUT figures are the position along those.
enum { CUT_A, CUT_B, SLOT };
template <class I, int FIGURES> struct Place { I at[FIGURES]; };

// Points in some order: for each axis, fastest first, its extent and what one step along it adds to each figure.
// The first `common` axes hold a number of points that goes `apart` times into BLOCK.
template <int RANK, int FIGURES> struct Walk {
    i64 count, rank, common, apart;
    struct { Divisor by; i64 step[FIGURES]; } axis[RANK];
};

// Takes the digits of axes `from` to `to` off each of `rest`, and adds their steps to the places.
// The places are found together, because fetching an axis takes longer than using it.
template <class I, int RANK, int FIGURES, int N>
DEVICE void advance(const Walk<RANK, FIGURES>& walk, int from, int to, int (&rest)[N], Place<I, FIGURES> (&places)[N]) {
#pragma unroll 1
    for (int a = from; a < to; ++a) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const int digit = take_digit(rest[n], walk.axis[a].by);
#pragma unroll
            for (int f = 0; f < FIGURES; ++f) places[n].at[f] += digit * I(walk.axis[a].step[f]);
        }
    }
}

// The places of a walk's points `first`, `first + BLOCK` and so on. Past the end of the walk, they are inside no tile.
template <class I, int RANK, int FIGURES, int N>
DEVICE void locate(const Walk<RANK, FIGURES>& walk, int first, Place<I, FIGURES> (&places)[N]) {
    // On the common axes all the points have the same digits.
    int others[1] = {first}, rest[N];
    Place<I, FIGURES> start[1] = {};
    advance(walk, 0, int(walk.common), others, start);
#pragma unroll
    for (int n = 0; n < N; ++n) {
        rest[n] = others[0] + n * int(walk.apart);
        places[n] = start[0];
        if (first + n * BLOCK >= int(walk.count)) places[n].at[CUT_A] = TILE;
    }
    advance(walk, int(walk.common), int(walk.rank), rest, places);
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

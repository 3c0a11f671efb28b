// The key of a point that stores nothing. It sorts last.
constexpr i64 NOWHERE = i64(~0ull >> 1);

struct Replace {};

template <class Op, class T> DEVICE Pack<T, 1> joined(Op, Pack<T, 1> a, Pack<T, 1> b) {
    return {{Op::join(a.part[0], b.part[0])}};
}

template <class T> DEVICE Pack<T, 2> joined(Sum, Pack<T, 2> a, Pack<T, 2> b) {
    return {{a.part[0] + b.part[0], a.part[1] + b.part[1]}};
}

template <class T> DEVICE Pack<T, 2> joined(Prod, Pack<T, 2> a, Pack<T, 2> b) {
    return {{mul(a.part[0], b.part[0]) - mul(a.part[1], b.part[1]),
             mul(a.part[0], b.part[1]) + mul(a.part[1], b.part[0])}};
}

// Complex numbers are ordered by real part, then imaginary part, and the first NaN wins.
template <class T> DEVICE bool has_nan(Pack<T, 2> a) { return a.part[0] != a.part[0] || a.part[1] != a.part[1]; }

template <class T> DEVICE bool is_below(Pack<T, 2> a, Pack<T, 2> b) {
    return a.part[0] < b.part[0] || (a.part[0] == b.part[0] && a.part[1] < b.part[1]);
}

template <class T> DEVICE Pack<T, 2> joined(Max, Pack<T, 2> a, Pack<T, 2> b) {
    return !has_nan(a) && (has_nan(b) || is_below(a, b)) ? b : a;
}

template <class T> DEVICE Pack<T, 2> joined(Min, Pack<T, 2> a, Pack<T, 2> b) {
    return !has_nan(a) && (has_nan(b) || is_below(b, a)) ? b : a;
}

// Where the run of equal keys that starts at `first` ends. Short runs, the usual kind, take few steps.
DEVICE int end_of_run(const i64* keys, int first, int count) {
    int last = first, step = 1;
    for (; last + step < count && keys[last + step] == keys[first]; step *= 2) last += step;
    for (; step > 0; step /= 2) {
        if (last + step < count && keys[last + step] == keys[first]) last += step;
    }
    return last + 1;
}

template <class T, int PARTS> DEVICE void apply_run(Replace, char* at, const Pack<T, PARTS>* values, int count) {
    store<T, PARTS>(at, values[count - 1]);
}

template <class Op, class T, int PARTS> DEVICE void apply_run(Op op, char* at, const Pack<T, PARTS>* values, int count) {
    Pack<T, PARTS> element = load<T, PARTS>(at);
#pragma unroll 8
    for (int n = 0; n < count; ++n) element = joined(op, element, values[n]);
    store<T, PARTS>(at, element);
}

// In memory a bool is any byte but 0.
struct Any { static DEVICE u8 join(u8 a, u8 b) { return a != 0 || b != 0; } };
struct All { static DEVICE u8 join(u8 a, u8 b) { return a != 0 && b != 0; } };

// Joins the bits of two float16 as NumPy does: as floats, rounding the result to nearest, ties to even.
template <class Op> struct OfHalves {
    static DEVICE float widened(u16 a) {
        const u32 size = a & 0x7fff, sign = u32(a >> 15) << 31;
        // The product moves the exponent to a float's bias, and normalises a subnormal.
        return size < 0x7c00 ? mul(as_float(sign | size << 13), 0x1p112f) : as_float(sign | 0x7f800000 | size << 13);
    }
    static DEVICE u16 join(u16 a, u16 b) {
        const float x = Op::join(widened(a), widened(b)), size = magnitude(x);
        const u32 sign = bits(x) >> 31 << 15, wide = bits(size);
        if (!(size < 65520.0f)) return u16(sign | (x != x ? 0x7e00 : 0x7c00));
        // Beside one half, the last place of a float is that of a subnormal float16.
        if (size < 0x1p-14f) return u16(sign | (bits(size + 0.5f) - bits(0.5f)));
        return u16(sign | (wide - (112u << 23) + 0xfff + (wide >> 13 & 1)) >> 13);
    }
};

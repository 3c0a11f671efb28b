// Python's integers, in as many words as their range needs. CUDA has 128-bit ones only by an option, and no wider.

// Two's complement, lowest word first. It wraps. Its functions are friends, so that they hide none of the prelude's.
template <int N> struct Wide {
    u64 word[N];

    DEVICE explicit Wide(i64 x) {
#pragma unroll
        for (int n = 0; n < N; ++n) word[n] = u64(n ? x >> 63 : x);
    }
    template <int M> DEVICE explicit Wide(const Wide<M>& x) {
#pragma unroll
        for (int n = 0; n < N; ++n) word[n] = n < M ? x.word[n < M ? n : 0] : u64(i64(x.word[M - 1]) >> 63);
    }
    template <class... Words> DEVICE Wide(u64 first, u64 second, Words... rest) : word{first, second, rest...} {}
    DEVICE explicit operator i64() const { return i64(word[0]); }

    DEVICE bool is_negative() const { return i64(word[N - 1]) < 0; }
    DEVICE bool fits() const { return *this == Wide(i64(word[0])); }

    friend DEVICE bool operator==(Wide a, Wide b) {
        u64 differing = 0;
#pragma unroll
        for (int n = 0; n < N; ++n) differing |= a.word[n] ^ b.word[n];
        return differing == 0;
    }
    // As unsigned numbers.
    friend DEVICE bool is_below(Wide a, Wide b) {
        bool below = false;
#pragma unroll
        for (int n = 0; n < N; ++n) below = a.word[n] == b.word[n] ? below : a.word[n] < b.word[n];
        return below;
    }
    friend DEVICE bool operator!=(Wide a, Wide b) { return !(a == b); }
    friend DEVICE bool operator<(Wide a, Wide b) { return is_below(a, b) != (a.is_negative() != b.is_negative()); }
    friend DEVICE bool operator<=(Wide a, Wide b) { return !(b < a); }

    friend DEVICE Wide operator&(Wide a, Wide b) {
#pragma unroll
        for (int n = 0; n < N; ++n) a.word[n] &= b.word[n];
        return a;
    }
    friend DEVICE Wide operator>>(Wide a, Wide count) {
        const u64 sign = u64(i64(a.word[N - 1]) >> 63);
        const int bits = int(count.word[0] % 64);
        for (u64 words = count.word[0] / 64; words > 0; --words) {
#pragma unroll
            for (int n = 0; n < N; ++n) a.word[n] = n + 1 < N ? a.word[(n + 1) % N] : sign;
        }
#pragma unroll
        for (int n = 0; n < N; ++n) a.word[n] = a.word[n] >> bits | (n + 1 < N ? a.word[(n + 1) % N] : sign) << 1 << (63 - bits);
        return a;
    }

    friend DEVICE Wide add(Wide a, Wide b) {
        u64 carry = 0;
#pragma unroll
        for (int n = 0; n < N; ++n) {
            const u64 sum = a.word[n] + b.word[n];
            a.word[n] = sum + carry;
            carry = (sum < b.word[n]) | (a.word[n] < sum);
        }
        return a;
    }
    friend DEVICE Wide neg(Wide a) {
#pragma unroll
        for (int n = 0; n < N; ++n) a.word[n] = ~a.word[n];
        return add(a, Wide(1));
    }
    friend DEVICE Wide sub(Wide a, Wide b) { return add(a, neg(b)); }
    friend DEVICE Wide mul(Wide a, Wide b) {
        Wide total(0);
#pragma unroll
        for (int i = 0; i < N; ++i) {
            u64 carry = 0;
#pragma unroll
            for (int j = 0; i + j < N; ++j) {
                const u64 low = a.word[i] * b.word[j] + carry;
                carry = __umul64hi(a.word[i], b.word[j]) + (low < carry);
                total.word[i + j] += low;
                carry += total.word[i + j] < low;
            }
        }
        return total;
    }
};

// `//` rounds down, and `%` has the divisor's sign. Dividing by 0 gives 0, and leaves the dividend.

template <class T> struct Division { T quotient, rest; };

DEVICE Division<i64> divided(i64 a, i64 b) {
    // An index that wraps round is seldom far out, and dividing is slow.
    if (b == 0 || (a >= 0 && a < b)) return {0, a};
    if (b > 0 && a < 0 && a >= -b) return {-1, a + b};
    if (b > 0 && a >= b && a - b < b) return {1, a - b};
    if (b == -1) return {neg(a), 0};
    const i64 quotient = a / b, rest = a - quotient * b;
    if (rest != 0 && (rest < 0) != (b < 0)) return {quotient - 1, rest + b};
    return {quotient, rest};
}

template <int N> DEVICE Division<Wide<N>> divided(Wide<N> a, Wide<N> b) {
    typedef Wide<N> T;
    if (b == T(0)) return {b, a};
    if (a.fits() && b.fits() && !b.is_negative()) {
        const Division<i64> narrow = divided(i64(a), i64(b));
        return {T(narrow.quotient), T(narrow.rest)};
    }
    // Bit by bit, on the magnitudes. The dividend leaves at the top as the quotient enters at the bottom.
    const T divisor = b.is_negative() ? neg(b) : b;
    T quotient = a.is_negative() ? neg(a) : a, rest(0);
#pragma unroll 1
    for (int bit = 0; bit < 64 * N; ++bit) {
        rest = add(rest, rest);
        rest.word[0] |= u64(quotient.is_negative());
        quotient = add(quotient, quotient);
        if (!is_below(rest, divisor)) {
            rest = sub(rest, divisor);
            quotient.word[0] |= 1;
        }
    }
    if (a.is_negative()) rest = neg(rest);
    if (a.is_negative() == b.is_negative()) return {quotient, rest};
    if (rest == T(0)) return {neg(quotient), rest};
    return {sub(T(-1), quotient), add(rest, b)};
}

template <class T, class U> DEVICE T floor_div(T a, U b) { return divided(a, T(b)).quotient; }
template <class T, class U> DEVICE T floor_mod(T a, U b) { return divided(a, T(b)).rest; }

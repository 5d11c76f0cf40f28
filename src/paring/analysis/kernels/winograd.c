/* The kernel of winograd.py, which gives the formula, defines P, Q and GROUP, and checks every size.

   Tensors are (image, y, x, channel), and `depth`, `inputs` and `outputs` count vectors of channels. Tiles are taken
   GROUP at a time, through all the images, so that what lies between the three steps stays in the cache. */

#include <stddef.h>

/* The sums for ROWS tiles and WIDEST vectors of channels stay in registers. */
#if defined __AVX512F__
enum { LANES = 16, WIDEST = 4 };
#elif defined __AVX__
enum { LANES = 8, WIDEST = 2 };
#else
enum { LANES = 4, WIDEST = 2 };
#endif
enum { ROWS = GROUP / 2 };
enum { AHEAD = 8 }; /* rows to prefetch by, since the processor does not foresee the order of tiles */

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Mask __attribute__((vector_size(4 * LANES)));
typedef Vector Spread[GROUP][36]; /* one vector of channels, for every position of every tile of a group */
typedef ptrdiff_t Index;
typedef struct { Index image, top, left; } Tile;

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count, step) for (Index i = 0; i < (count); i += (step))
#define UNROLLED(i, count) _Pragma("GCC unroll 12") EACH(i, count, 1)

/* B' d, from a row of a 6x6 into a column. */
INLINE void spread(const Vector *d, Vector *to) {
    Vector even_p = d[4] - Q * Q * d[2], odd_p = d[3] - Q * Q * d[1];
    Vector even_q = d[4] - P * P * d[2], odd_q = d[3] - P * P * d[1];
    Vector first = d[4] - (P * P + Q * Q) * d[2] + P * P * Q * Q * d[0];
    Vector last = d[5] - (P * P + Q * Q) * d[3] + P * P * Q * Q * d[1];
    to[0] = first, to[30] = last;
    to[6] = even_p + P * odd_p, to[12] = even_p - P * odd_p;
    to[18] = even_q + Q * odd_q, to[24] = even_q - Q * odd_q;
}

/* A' m, from six vectors that are `apart` to four that are as far apart. */
INLINE void gather(const Vector *m, Vector *to, int apart) {
    Vector even_p = m[apart] + m[2 * apart], odd_p = m[apart] - m[2 * apart];
    Vector even_q = m[3 * apart] + m[4 * apart], odd_q = m[3 * apart] - m[4 * apart];
    to[0] = m[0] + even_p + even_q;
    to[apart] = P * odd_p + Q * odd_q;
    to[2 * apart] = P * P * even_p + Q * Q * even_q;
    to[3 * apart] = m[5 * apart] + P * P * P * odd_p + Q * Q * Q * odd_q;
}

INLINE void read_tile(const Vector *x, Tile tile, Index height, Index width, Index depth, Spread *to, int t) {
    EACH(c, depth, 1) {
        Vector row[6], half[36];
        EACH(a, 6, 1) {
            Index top = tile.top + a - 1, at = ((tile.image * height + top) * width + tile.left - 1) * depth + c;
            UNROLLED(b, 6) {
                int inside = top >= 0 && top < height && tile.left + b > 0 && tile.left + b <= width;
                row[b] = inside ? x[at + b * depth] : (Vector){};
                if (a < 4 && b < 4) __builtin_prefetch(x + at + (AHEAD * width + b) * depth, 0, 2);
            }
            spread(row, half + a);
        }
        EACH(b, 6, 1) spread(half + 6 * b, to[c][t] + b);
    }
}

/* For each of the 36 positions, (tiles, inputs) x (inputs, outputs). */
INLINE void multiply(Spread *d, const Vector *weight, Spread *m, Index inputs, Index outputs, int vectors) {
    const int rows = vectors == WIDEST ? ROWS : 2 * ROWS;
    EACH(position, 36, 1) EACH(k, outputs, vectors) EACH(t, GROUP, rows) {
        const Vector *right = weight + position * inputs * LANES * outputs + k;
        Vector sum[2 * ROWS][WIDEST];
        UNROLLED(r, rows) UNROLLED(v, vectors) sum[r][v] = (Vector){};
        EACH(c, inputs, 1) EACH(lane, LANES, 1) {
            UNROLLED(r, rows) {
                float left = ((const float *)&d[c][t + r][position])[lane];
                UNROLLED(v, vectors) sum[r][v] += left * right[v];
            }
            right += outputs;
        }
        UNROLLED(r, rows) UNROLLED(v, vectors) m[k + v][t + r][position] = sum[r][v];
    }
}

INLINE void write_tile(Spread *from, int t, const Vector *bias, const Vector *addend, int relu,
                       Tile tile, Index height, Index width, Index depth, Vector *y) {
    EACH(c, depth, 1) {
        Vector row[4], half[24], shift = bias ? bias[c] : (Vector){};
        EACH(b, 6, 1) gather(from[c][t] + b, half + b, 6);
        for (int a = 0; a < 4 && tile.top + a < height; a++) {
            gather(half + 6 * a, row, 1);
            UNROLLED(b, 4) if (tile.left + b < width) {
                Index at = ((tile.image * height + tile.top + a) * width + tile.left + b) * depth + c;
                Vector value = row[b] + shift;
                if (addend) value += addend[at];
                y[at] = relu ? (Vector)((Mask)value & ~(value < 0)) : value;
                __builtin_prefetch(y + at + AHEAD * width * depth, 1, 2);
                if (addend) __builtin_prefetch(addend + at + AHEAD * width * depth, 0, 2);
            }
        }
    }
}

/* `bias` and `addend` may be null. */
void convolve(const Vector *x, const Vector *weight, const Vector *bias, const Vector *addend, Spread *scratch,
              Vector *y, Index images, Index height, Index width, Index in_channels, Index out_channels, Index relu) {
    Index inputs = in_channels / LANES, outputs = out_channels / LANES;
    Spread *d = scratch, *m = scratch + inputs;
    for (Tile next = {}; next.image < images;) {
        Tile tiles[GROUP];
        EACH(t, GROUP, 1) {
            tiles[t] = next.image < images ? next : tiles[0]; /* the last group is filled with repeats */
            read_tile(x, tiles[t], height, width, inputs, d, t);
            if ((next.left += 4) >= width) next.left = 0, next.top += 4;
            if (next.top >= height) next.top = 0, next.image++;
        }
        if (outputs % WIDEST == 0) multiply(d, weight, m, inputs, outputs, WIDEST);
        else if (outputs % 2 == 0) multiply(d, weight, m, inputs, outputs, 2);
        else multiply(d, weight, m, inputs, outputs, 1);
        EACH(t, GROUP, 1) write_tile(m, t, bias, addend, relu, tiles[t], height, width, outputs, y);
    }
}

// Fused bias-activation and upfirdn2d. kernels.py compiles one variant at a time, with
//   KERNEL  BIAS_ACT or UPFIRDN2D
//   TYPE    float, Half or BFloat16: how numbers are stored. All arithmetic is in float.
//   LANES   how many neighbouring numbers a thread moves with one load
// and the constants named above each kernel. Threads share nothing and no header is needed,
// so this file also builds as C++ for the host.

#define BIAS_ACT 1
#define UPFIRDN2D 2

struct Half {
#ifdef __CUDA_ARCH__
    unsigned short bits;
    __device__ operator float() const { float x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits)); return x; }
    __device__ void operator=(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
#else
    _Float16 value;
    operator float() const { return value; }
    void operator=(float x) { value = x; }
#endif
};

struct BFloat16 {
    unsigned short bits;
    __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
    __device__ void operator=(float x) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
        unsigned all = __float_as_uint(x);  // round to nearest, ties to even
        bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
#endif
    }
};

// Numbers travel as whole machine words, so that 16 bytes are one instruction whatever their type.
template <int BYTES> struct alignas(BYTES < 16 ? BYTES : 16) Words { unsigned word[BYTES / 4]; };
template <> struct Words<2> { unsigned short word; };

template <typename T> union Pack {
    Words<sizeof(T) * LANES> words;
    T lane[LANES];
};

template <typename T> __device__ Pack<T> load(const Pack<T>* from, bool inside = true) {
    Pack<T> pack = {};
    if (inside) pack.words = from->words;
    return pack;
}

template <typename T> __device__ void store(Pack<T>* to, const float* values) {
    Pack<T> pack;
    for (int l = 0; l < LANES; l++) pack.lane[l] = values[l];
    to->words = pack.words;
}

#if KERNEL == BIAS_ACT
// The tensor is a matrix of `rows` by `columns` packs; a thread takes ROWS rows of one column.
//   PLANAR  0: a row is one pixel's channels. 1: a row is one image, with `plane` packs a channel.
//   GATED   0: out = activation(x + bias).    1: out = (x + bias) * the slope where it gave y.
// `bias` may be null. `sums`, unless null, gets each thread's total: the bias gradient in parts.
extern "C" __global__ void __launch_bounds__(THREADS) kernel(
    const Pack<TYPE>* __restrict__ x, const float* __restrict__ bias, const Pack<TYPE>* __restrict__ y,
    Pack<TYPE>* __restrict__ out, Pack<float>* __restrict__ sums,
    int rows, int columns, int plane, float slope, float gain, float clamp) {
    const unsigned thread = blockIdx.x * THREADS + threadIdx.x;
    const int column = thread % columns, first = thread / columns * ROWS;
    if (first >= rows) return;
    const long long start = (long long)first * columns + column;

    float shift[LANES], total[LANES] = {};
    for (int l = 0; l < LANES; l++) shift[l] = bias ? bias[PLANAR ? column / plane : column * LANES + l] : 0;

    Pack<TYPE> xs[ROWS], ys[ROWS];  // all loads first, so that they are in flight together
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        xs[r] = load(x + start + (long long)r * columns, first + r < rows);
        if (GATED) ys[r] = load(y + start + (long long)r * columns, first + r < rows);
    }
#pragma unroll
    for (int r = 0; r < ROWS; r++) {
        if (first + r >= rows) break;
        float values[LANES];
        for (int l = 0; l < LANES; l++) {
            float v = xs[r].lane[l] + shift[l];
            const float at = GATED ? (float)ys[r].lane[l] : v;
            v *= at > 0 ? gain : gain * slope;
            if (GATED) v = fabsf(at) >= clamp ? 0 : v;
            else v = fabsf(v) > clamp ? copysignf(clamp, v) : v;  // not fminf, which would hide a NaN
            values[l] = v;
            total[l] += v;
        }
        store(out + start + (long long)r * columns, values);
    }
    if (GATED && sums) store(sums + thread, total);
}

#elif KERNEL == UPFIRDN2D
// The tensor is (images, height, width, depth) in packs; in NCHW each channel is an image of depth 1.
// A thread makes TILE_H by TILE_W outputs and reads each input that they need once, filtering
// along the row and then down the column. With TAPS, UP, DOWN and PAD known here, the
// loops unroll and the inserted zeros cost nothing. The tile's sides are multiples of UP.
extern "C" __global__ void __launch_bounds__(THREADS) kernel(
    const Pack<TYPE>* __restrict__ x, Pack<TYPE>* __restrict__ out,
    int images, int height, int width, int depth, int out_height, int out_width) {
    const unsigned across = (out_width + TILE_W - 1) / TILE_W, along = (out_height + TILE_H - 1) / TILE_H;
    const unsigned thread = blockIdx.x * THREADS + threadIdx.x, tile = thread / depth;
    const int left = tile % across * TILE_W, top = tile / across % along * TILE_H, image = tile / across / along;
    if (image >= images) return;
    x += (long long)image * height * width * depth + thread % depth;
    out += (long long)image * out_height * out_width * depth + thread % depth;

    constexpr float taps[] = {TAPS};
    constexpr int LENGTH = sizeof(taps) / sizeof(float);
    float total[TILE_H][TILE_W][LANES] = {};
#pragma unroll
    for (int r = 0; r < (TILE_H - 1) * DOWN + LENGTH; r++) {  // r and c count upsampled, padded pixels
        if ((r - PAD) % UP) continue;
        const int row = top / UP * DOWN + (r - PAD) / UP;
        float line[TILE_W][LANES] = {};
#pragma unroll
        for (int c = 0; c < (TILE_W - 1) * DOWN + LENGTH; c++) {
            if ((c - PAD) % UP) continue;
            const int column = left / UP * DOWN + (c - PAD) / UP;
            const bool inside = (unsigned)row < (unsigned)height && (unsigned)column < (unsigned)width;
            const Pack<TYPE> pixel = load(x + (row * width + column) * depth, inside);
#pragma unroll
            for (int j = 0; j < TILE_W; j++) {
                const int k = LENGTH - 1 - (c - j * DOWN);
                if (0 <= k && k < LENGTH)
                    for (int l = 0; l < LANES; l++) line[j][l] += taps[k] * pixel.lane[l];
            }
        }
#pragma unroll
        for (int i = 0; i < TILE_H; i++) {
            const int k = LENGTH - 1 - (r - i * DOWN);
            if (0 <= k && k < LENGTH)
                for (int j = 0; j < TILE_W; j++)
                    for (int l = 0; l < LANES; l++) total[i][j][l] += taps[k] * line[j][l];
        }
    }
#pragma unroll
    for (int i = 0; i < TILE_H; i++)
#pragma unroll
        for (int j = 0; j < TILE_W; j++)
            if (top + i < out_height && left + j < out_width)
                store(out + ((top + i) * out_width + left + j) * depth, total[i][j]);
}
#endif

// softmax(Q K^T / sqrt(SIZE)) V for square matrices, written once for two kinds of block.
// A warp takes a query. Tiles of keys and values pass through shared memory, under an online softmax.
#include <cooperative_groups.h>

constexpr int SIZE = 1024, WARP_SIZE = 32, WARP_COUNT = 8, TILE_SIZE = 4, PER_LANE = SIZE / WARP_SIZE;

struct PlainBlock {
    __device__ unsigned thread_rank() const { return threadIdx.x; }
    __device__ void sync() const { __syncthreads(); }
};

template <class Block>
__device__ void attend(Block block, const float *q, const float *k, const float *v, float *out) {
    __shared__ float keys[TILE_SIZE * SIZE], values[TILE_SIZE * SIZE];
    const int thread = block.thread_rank(), lane = thread % WARP_SIZE;
    const int offset = (blockIdx.x * WARP_COUNT + thread / WARP_SIZE) * SIZE + lane;
    float query[PER_LANE], sums[PER_LANE] = {}, max_score = -3e38f, total = 0;
    for (int i = 0; i < PER_LANE; i++) query[i] = q[offset + i * WARP_SIZE] / sqrtf(SIZE);

    for (int first = 0; first < SIZE * SIZE; first += TILE_SIZE * SIZE) {
        for (int index = thread; index < TILE_SIZE * SIZE; index += WARP_COUNT * WARP_SIZE)
            keys[index] = k[first + index], values[index] = v[first + index];
        block.sync();
        for (int index = lane; index < TILE_SIZE * SIZE; index += SIZE) {
            float score = 0;
            for (int i = 0; i < PER_LANE; i++) score += query[i] * keys[index + i * WARP_SIZE];
            for (int distance = WARP_SIZE / 2; distance; distance /= 2) score += __shfl_xor_sync(~0u, score, distance);
            const float new_max = fmaxf(max_score, score);
            const float rescale = expf(max_score - new_max), weight = expf(score - new_max);
            for (int i = 0; i < PER_LANE; i++)
                sums[i] = sums[i] * rescale + weight * values[index + i * WARP_SIZE];
            max_score = new_max, total = total * rescale + weight;
        }
        block.sync();
    }
    for (int i = 0; i < PER_LANE; i++) out[offset + i * WARP_SIZE] = sums[i] / total;
}

extern "C" __global__ void with_syncthreads(float *q, float *k, float *v, float *out) {
    attend(PlainBlock(), q, k, v, out);
}

extern "C" __global__ void with_thread_block_group(float *q, float *k, float *v, float *out) {
    attend(cooperative_groups::this_thread_block(), q, k, v, out);
}

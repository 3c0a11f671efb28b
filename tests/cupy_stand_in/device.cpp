// Runs a CUDA grid on one CPU thread, with a fiber for each CUDA thread that has to wait.
//
// Kernels are built with g++'s thread and undefined-behaviour instrumentation, but the hooks are the ones below.
// They stop a launch at an access out of bounds or misaligned, a race, a read of shared memory that the block has not
// written, or an integer overflow. So a missing barrier is caught even when the order of threads happens to hide it.

#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstring>
#include <unordered_map>

struct Dim { unsigned x, y, z; };
struct Range { uintptr_t start, end; };

struct Launch {
    void (*entry)(void**);
    void** arguments;
    Dim grid, block;
    int threads, backwards, buffer_count;
    Range* buffers;
    Range constants, shared;
};

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 19;

enum State { NEW, READY, AT_SHUFFLE, AT_BARRIER, DONE };

struct Thread {
    State state;
    int site;  // The line of its barrier, or the bit of its shuffle.
    uint64_t offered, received;
    jmp_buf resume;
};

// The last write of an address, or its last reads. An epoch ends at each barrier, and at the end of a block.
struct Touch { uint64_t epoch; int thread; };
struct History { Touch write, read; };
constexpr int SEVERAL = -1;

Launch launch;
Dim block;
Thread threads[MAX_THREADS];
int current, stacks_used;
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
jmp_buf scheduler, failure;
const char* fault;
uint64_t epoch, first_epoch;
std::unordered_map<uintptr_t, History> histories;

[[noreturn]] void fail(const char* message) {
    fault = message;
    _longjmp(failure, 1);
}

bool within(uintptr_t at, size_t size, Range range) { return range.start <= at && at + size <= range.end; }

void check_bounds(uintptr_t at, size_t size) {
    for (int n = 0; n < launch.buffer_count; ++n) {
        if (within(at, size, launch.buffers[n])) return;
    }
    fail("an access out of bounds");
}

// Blocks are never ordered, but each has shared memory of its own.
bool races(Touch earlier, bool is_shared) {
    if (earlier.epoch == 0) return false;
    return earlier.epoch < first_epoch ? !is_shared : earlier.epoch == epoch && earlier.thread != current;
}

void record(History& history, bool is_shared, bool is_write) {
    if (races(history.write, is_shared) || (is_write && races(history.read, is_shared))) fail("a race");
    if (is_write) {
        history.write = {epoch, current};
    } else if (is_shared && history.write.epoch < first_epoch) {
        fail("a race: a read of shared memory that this block has not written");
    } else if (races(history.read, is_shared)) {
        history.read.thread = SEVERAL;
    } else {
        history.read = {epoch, current};
    }
}

void touch(void* address, size_t size, size_t alignment, bool is_write) {
    const uintptr_t at = uintptr_t(address);
    if (at - uintptr_t(stacks) < sizeof stacks || (!is_write && within(at, size, launch.constants))) return;
    const bool is_shared = within(at, size, launch.shared);
    if (!is_shared) check_bounds(at, size);
    if (at % alignment) fail("a misaligned access");
    // By words, so that a complex number meets its own parts.
    for (size_t word = 0; word < size; word += 4) record(histories[at + word], is_shared, is_write);
}

void wait(State state, int site) {
    Thread& thread = threads[current];
    thread.state = state;
    thread.site = site;
    if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

int in_order(int n, int count) { return launch.backwards ? count - 1 - n : n; }

// A thread that ends hands its stack to the next of its warp, so a kernel that never waits switches little.
void fiber() {
    while (true) {
        launch.entry(launch.arguments);
        threads[current].state = DONE;
        const int next = current + (launch.backwards ? -1 : 1);
        if (next < 0 || next >= launch.threads || next / WARP != current / WARP || threads[next].state != NEW) break;
        current = next;
    }
    _longjmp(scheduler, 1);
}

void step(int number) {
    current = number;
    if (_setjmp(scheduler)) return;
    if (threads[current].state == READY) _longjmp(threads[current].resume, 1);
    static ucontext_t context;
    if (!context.uc_stack.ss_size) getcontext(&context);
    context.uc_stack = {stacks[stacks_used++], 0, STACK_BYTES};
    makecontext(&context, fiber, 0);
    setcontext(&context);
}

// Runs until all its threads are at a barrier or done, so warps get as far apart as they can.
void run_warp(int first) {
    const int count = launch.threads - first < WARP ? launch.threads - first : WARP;
    Thread* lanes = threads + first;
    while (true) {
        int shuffling = 0;
        for (int n = 0; n < count; ++n) {
            const int lane = in_order(n, count);
            if (lanes[lane].state <= READY) step(first + lane);
        }
        for (int n = 0; n < count; ++n) shuffling += lanes[n].state == AT_SHUFFLE && lanes[n].site == lanes[0].site;
        for (int n = 0; n < count; ++n) {
            if (lanes[n].state == AT_SHUFFLE && shuffling != WARP) fail("a shuffle that part of the warp missed");
        }
        if (!shuffling) return;
        for (int n = 0; n < WARP; ++n) {
            lanes[n].received = lanes[n ^ lanes[n].site].offered;
            lanes[n].state = READY;
        }
    }
}

void run_block() {
    const int warps = (launch.threads + WARP - 1) / WARP;
    stacks_used = 0;
    first_epoch = ++epoch;
    for (int n = 0; n < launch.threads; ++n) threads[n].state = NEW;
    while (true) {
        for (int n = 0; n < warps; ++n) run_warp(in_order(n, warps) * WARP);
        for (int n = 1; n < launch.threads; ++n) {
            const bool differs = threads[n].state == AT_BARRIER && threads[n].site != threads[0].site;
            if (threads[n].state != threads[0].state || differs) fail("a barrier that part of the block missed");
        }
        if (threads[0].state == DONE) return;
        ++epoch;
        for (int n = 0; n < launch.threads; ++n) threads[n].state = READY;
    }
}

}  // namespace

extern "C" {

// Null, or what went wrong.
const char* shim_launch(const Launch* wanted) {
    launch = *wanted;
    histories = decltype(histories)();
    if (_setjmp(failure)) return fault;
    const int blocks = launch.grid.x * launch.grid.y;
    for (int n = 0; n < blocks; ++n) {
        const unsigned number = in_order(n, blocks);
        block = {number % launch.grid.x, number / launch.grid.x, 0};
        run_block();
    }
    return nullptr;
}

Dim shim_thread() {
    const unsigned row = current / launch.block.x;
    return {current % launch.block.x, row % launch.block.y, row / launch.block.y};
}
Dim shim_block() { return block; }
Dim shim_block_size() { return launch.block; }
Dim shim_grid() { return launch.grid; }
void shim_barrier(int line) { wait(AT_BARRIER, line); }
void shim_atomic(void* address, int size) { check_bounds(uintptr_t(address), size); }

void shim_shuffle(void* value, int size, int bit) {
    std::memcpy(&threads[current].offered, value, size);
    wait(AT_SHUFFLE, bit);
    std::memcpy(value, &threads[current].received, size);
}

#define ACCESSES(size) \
    void __tsan_read##size(void* at) { touch(at, size, size, false); } \
    void __tsan_write##size(void* at) { touch(at, size, size, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __tsan_read_range(void* at, size_t size) { touch(at, size, 1, false); }
void __tsan_write_range(void* at, size_t size) { touch(at, size, 1, true); }
void __tsan_init() {}

#define UNDEFINED(name, message) void __ubsan_handle_##name() { fail(message); }
UNDEFINED(out_of_bounds, "an array index out of bounds")
UNDEFINED(shift_out_of_bounds, "a shift past the width")
UNDEFINED(add_overflow, "a signed overflow")
UNDEFINED(sub_overflow, "a signed overflow")
UNDEFINED(mul_overflow, "a signed overflow")
UNDEFINED(negate_overflow, "a signed overflow")
UNDEFINED(divrem_overflow, "a division that traps")

}  // extern "C"

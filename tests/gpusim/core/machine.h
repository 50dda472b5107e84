// The simulated card's state, and what crosses the boundary to Python. Times are in nanoseconds.
#pragma once
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <memory>
#include <queue>
#include <random>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// Python reads these lists by name. Ops from SHFL on need the whole warp.
#define OPS(X) \
  X(NOP) X(MOV) X(PACK) X(UNPACK) X(SELP) X(CLOCK) X(CVT) X(SETP) X(PLOGIC) X(INT) X(WIDE) X(BITS) X(FLOAT) \
  X(LD) X(ST) X(ATOM) X(FENCE) X(CP) X(CP_COMMIT) X(CP_WAIT) X(PREFETCH) X(TMA_LOAD) X(TMA_STORE) \
  X(MBAR_INIT) X(MBAR_ARRIVE) X(MBAR_COPIES) X(MBAR_WAIT) X(TC_MMA) X(TC_COMMIT) X(GRID_WAIT) X(SLEEP) X(BRA) X(BRX) X(RET) \
  X(TRAP) X(SHFL) X(REDUX) X(VOTE) X(ELECT) X(BAR) X(LDMATRIX) X(STMATRIX) X(MMA) X(WGMMA) X(WG_COMMIT) \
  X(WG_WAIT) X(TC_ALLOC) X(TC_FREE) X(TC_LD) X(TC_ST)
#define MODES(X) \
  X(none) X(add) X(sub) X(mul) X(mulhi) X(mad) X(madhi) X(div) X(rem) X(min) X(max) X(abs) X(neg) X(and) \
  X(or) X(xor) X(not) X(shl) X(shr) X(bfe) X(bfi) X(popc) X(clz) X(brev) X(bfind) X(prmt) X(lop3) X(shfl) \
  X(shfr) X(fma) X(ex2) X(lg2) X(rcp) X(sqrt) X(rsqrt) X(tanh) X(sin) X(cos) X(copysign) X(eq) X(ne) X(lt) \
  X(le) X(gt) X(ge) X(num) X(nan) X(exch) X(cas) X(up) X(down) X(bfly) X(idx) X(all) X(any) X(ballot) \
  X(sync) X(arrive) X(expect) X(32x32b) X(16x32bx2) X(16x64b) X(16x128b) X(16x256b) X(f16) X(f8f6f4) X(i8)
#define TYPES(X) \
  X(u8) X(s8) X(u16) X(s16) X(u32) X(s32) X(u64) X(s64) X(f16) X(bf16) X(f32) X(tf32) X(e4m3) X(e5m2) X(e2m1)
#define FLAGS(X) \
  X(x2) X(from_x2) X(ftz) X(sat) X(satfinite) X(NaN) X(unordered) X(rz) X(rm) X(rp) X(integral) X(shared) \
  X(param) X(release) X(acquire) X(trans) X(trans_b) X(a_in_registers) X(negated) X(wrap) X(pack16) \
  X(in_order) X(past_l1) X(xorsign)
#define PIPES(X) X(free) X(alu) X(fma) X(xu) X(lsu) X(tensor)
#define CARD(X) \
  X(sms) X(resident) X(ghz) X(hot_ghz) X(dram_gbs) X(dram_ns) X(dram_channels) X(write_cost) X(l2_gbs) \
  X(l2_mb) X(l2_ns) X(link_bytes) X(atomic_ns) X(fence_ns) X(tma_ns) X(shared_cycles) X(barrier_cycles) \
  X(branch_cycles) X(window) X(tensor_macs) X(mma_cost) X(tensor_cycles) X(start_ns) X(predecessor_ns) \
  X(jitter_ns) X(seed) X(flop_budget)
#define COUNTS(X) \
  X(ns) X(instructions) X(dram_read) X(dram_written) X(l2_read) X(l2_written) X(flops) X(tensor_busy) \
  X(issue_busy) X(shared_busy) X(bank_conflicts) X(barriers) X(atomics) X(skipped_math)

#define AS_OP(n) n,
#define AS_MODE(n) M_##n,
#define AS_TYPE(n) T_##n,
#define AS_BIT(n) BIT_##n,
#define AS_FLAG(n) constexpr u32 F_##n = 1u << BIT_##n;
#define AS_PIPE(n) P_##n,
#define AS_FIELD(n) double n;
enum Op { OPS(AS_OP) };
enum Mode { MODES(AS_MODE) };
enum Type { TYPES(AS_TYPE) };
enum { FLAGS(AS_BIT) };
FLAGS(AS_FLAG)
enum Pipe { PIPES(AS_PIPE) PIPE_COUNT };
struct Card { CARD(AS_FIELD) };
struct Counts { COUNTS(AS_FIELD) };

// An operand is a slot of 32 words, or the complement of a place in the constant pool. A 64-bit value takes
// two slots, and a predicate is a lane mask in a slot's first word.
struct Instruction {
  i32 op, mode, type, from, flags, guard, guard_flip, first, results, sources, number, offset, pipe;
  float issue, cost, latency;  // cycles of the scheduler, of the pipe, and until the result
};

struct TensorMap {
  u64 base;
  i32 rank, element, swizzle, nan_fill;
  i32 size[5], box[5];
  i64 stride[5];  // bytes
};

struct Range { u64 begin, end; };

struct Kernel {
  const Instruction* code;
  const i32* operands;
  const u32* pool;
  const Range* ranges;  // sorted: the global memory that the launch may touch
  u8* executed;         // set for each instruction that some lane runs
  i64 range_count, slots, threads, shared, grid[3];
};

enum Special { TID, LANE, WARP, CTAID, NCTAID = CTAID + 3, NTID = NCTAID + 3, SMID };  // the first slots

constexpr u32 ALL = ~0u, SHARED_BASE = 1024;

struct Fault : std::runtime_error { using runtime_error::runtime_error; };

// Something that serves one request at a time.
struct Server {
  double free = 0;
  double take(double at, double span) { return free = std::max(free, at) + span; }
};

struct Program;
struct Path { i32 pc; u32 lanes; };
struct Copy { u32 to, size; u8 bytes[16]; };
struct CopyGroup { double done = 0; std::vector<Copy> copies; };
struct SharedRead { u64 descriptor, sum; i32 rows, transposed, type; };
struct ProductGroup { double done = 0; std::vector<SharedRead> reads; };

struct Warp {
  Program* program;
  i32 index, quarter;
  std::unique_ptr<u32[]> registers;
  std::vector<float> ready;
  std::vector<Path> paths;  // lanes that diverged; the last one runs
  double clock = 0;         // when it may next issue
  double latest = 0;        // the latest start of any instruction so far
  double stores = 0;        // when its stores have landed
  std::array<float, 256> starts{};
  u32 issued = 0;
  bool fenced = false;
  CopyGroup copying;
  std::deque<CopyGroup> copies;
  ProductGroup multiplying;
  std::deque<ProductGroup> products;
};

struct Barrier { i32 threads = 0, votes = 0; double latest = 0; std::vector<Warp*> waiting; };
struct Box { u32 to; std::vector<u8> bytes; std::vector<Copy> pieces; };  // from TMA, or from cp.async
struct MemoryBarrier {
  i32 count = 0, pending = 0, bytes = 0, phase = 0;
  double filling = 0, done = 0;
  std::vector<Box> coming, arrived;
  std::vector<Warp*> waiting;
};

struct CachedLine { u64 line = 0; u32 sectors = 0; double ready = 0; };

struct Sm {
  std::array<CachedLine, 256> l1;  // for timing only: loads always see the newest value
  Server issue[4], pipes[4][PIPE_COUNT], shared, in, out;
  std::vector<u32> tensor_memory;  // [column][lane]
  u32 columns = 0;                 // a bit for each 32 that are taken
  std::vector<Warp*> allocating;
};

struct Program {
  Sm* sm;
  i64 id;
  i32 running;
  double products_done = 0;
  std::vector<u8> shared;
  std::vector<Warp> warps;
  Barrier barriers[16];
  std::unordered_map<u32, MemoryBarrier> memory_barriers;
};

#define LANES for (int l = 0; l < 32; l++)
#define EACH_OF(mask) for (u32 rest = (mask), l; rest && (l = __builtin_ctz(rest), true); rest &= rest - 1)

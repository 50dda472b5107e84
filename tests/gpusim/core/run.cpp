// Runs a launch: warps in the order of their clocks, each for a short stretch.
#include "tensor.h"

namespace {

constexpr double STRETCH = 24;    // ns that a warp may run ahead of the others
constexpr double STUCK = 500000;  // ns with no store and no product, after which a launch counts as hung

enum Outcome { NEXT, JUMPED, SLEEPS };

Outcome barrier(const Step& s) {
  Barrier& at = s.program().barriers[s.uniform(0) % 16];
  const int needed = s.uniform(1) ? s.uniform(1) : 32 * s.program().running;
  at.threads += 32, at.latest = std::max(at.latest, s.start);
  if (s.is.results) at.votes += __builtin_popcount(s.predicate(2));
  if (s.is.mode != M_arrive) at.waiting.push_back(&s.warp);
  s.warp.paths.back().pc++;
  if (at.threads >= needed) {
    s.launch.counts.barriers++;
    for (Warp* warp : at.waiting) {
      const Instruction& is = s.launch.kernel.code[warp->paths.back().pc - 1];
      if (is.results) std::fill_n(&warp->registers[32 * s.launch.kernel.operands[is.first]], 32, at.votes);
      s.launch.wake(*warp, at.latest + s.cycles(s.launch.card.barrier_cycles));
    }
    at = {};
  }
  return s.is.mode == M_arrive ? JUMPED : SLEEPS;
}

// Of diverged lanes, those that are furthest behind run first, and meet the others on the way.
void regroup(Warp& warp) {
  auto& paths = warp.paths;
  std::sort(paths.begin(), paths.end(), [](Path a, Path b) { return a.pc > b.pc; });
  for (size_t i = paths.size(); i-- > 0;) {
    if (i && paths[i - 1].pc == paths[i].pc) paths[i - 1].lanes |= std::exchange(paths[i].lanes, 0);
    if (!paths[i].lanes) paths.erase(paths.begin() + i);
  }
}

Outcome jump(const Step& s, int target) {
  Path& path = s.warp.paths.back();
  if (target >= 0 && s.lanes == path.lanes) {
    path.pc = target;
  } else {
    path.lanes &= ~s.lanes, path.pc++;
    if (target >= 0) s.warp.paths.push_back({target, s.lanes});
    regroup(s.warp);
  }
  s.stall(s.start + s.cycles(s.launch.card.branch_cycles));
  return JUMPED;
}

Outcome execute(const Step& s) {
  Warp& warp = s.warp;
  switch (Op(s.is.op)) {
    case NOP: break;
    case MOV: case SELP: case PACK: case UNPACK: WIDTH[s.is.type] == 64 ? move<u64>(s) : move<u32>(s); break;
    case CLOCK: s.put<u64>([&](int) { return u64(s.start) + 1; }); break;
    case CVT: convert(s); break;
    case SETP: set_predicate(s); break;
    case PLOGIC: predicate_logic(s); break;
    case INT: by_integer_type(s.is.type, [&](auto t) { integer<decltype(t)>(s); }); break;
    case WIDE: by_integer_type(s.is.type, [&](auto t) { wide<decltype(t)>(s); }); break;
    case BITS: bits(s); break;
    case FLOAT: floating(s); break;
    case LD: load(s); break;
    case ST: store(s); break;
    case ATOM: atomic(s); break;
    case FENCE: break;
    case CP: copy(s); break;
    case CP_COMMIT: warp.copies.push_back(std::exchange(warp.copying, {})); break;
    case CP_WAIT: await_copies(s); break;
    case PREFETCH: prefetch(s); break;
    case TMA_LOAD: case TMA_STORE: tensor_copy(s); break;
    case MBAR_INIT: EACH_OF(s.lanes) {
      i32 count = s.source(1)[l];
      s.program().memory_barriers[s.source(0)[l] + s.is.offset] = {count, count};
    } break;
    case MBAR_ARRIVE: case TC_COMMIT: arrive(s); break;
    case MBAR_COPIES: arrive_after_copies(s); break;
    case MBAR_WAIT: return await_phase(s) ? NEXT : SLEEPS;
    case TC_MMA: tcgen05_mma(s); break;
    case GRID_WAIT: s.stall(s.launch.card.predecessor_ns); break;
    case SLEEP: s.stall(s.start + s.uniform(0)); break;
    case BRA: return jump(s, s.is.number);
    case BRX: return jump(s, s.uniform(1 + s.uniform(0)));
    case RET: return jump(s, -1);
    case TRAP: throw Fault("trap");
    case SHFL: shuffle(s); break;
    case REDUX: reduce(s); break;
    case VOTE: vote(s); break;
    case ELECT: s.put([&](int) { return __builtin_ctz(s.lanes); }), s.put_predicate(s.lanes & -s.lanes, 1); break;
    case BAR: return barrier(s);
    case LDMATRIX: case STMATRIX: move_matrices(s); break;
    case MMA: mma(s); break;
    case WGMMA: wgmma(s); break;
    case WG_COMMIT: warp.products.push_back(std::exchange(warp.multiplying, {})); break;
    case WG_WAIT: await_products(s); break;
    case TC_ALLOC: return allocate_columns(s) ? NEXT : SLEEPS;
    case TC_FREE: free_columns(s); break;
    case TC_LD: case TC_ST: move_tensor_memory(s); break;
  }
  return NEXT;
}

// A release first waits for the program's stores. True if that wait begins now.
bool begins_fence(Launch& launch, Warp& warp, double at) {
  if (std::exchange(warp.fenced, !warp.fenced)) return false;
  for (const Warp& other : warp.program->warps) at = std::max(at, other.stores - launch.card.l2_ns);
  launch.wake(warp, at + launch.card.fence_ns);
  return true;
}

// ptxas reorders PTX, so an instruction waits only for its operands, its turn, and the one a window before it.
// False once the warp has ended.
bool run(Launch& launch, Warp& warp, double now) {
  const Kernel& kernel = launch.kernel;
  const u32 window = launch.card.window;
  Sm& sm = *warp.program->sm;
  for (size_t tries = 0; !warp.paths.empty();) {
    const Path path = warp.paths.back();
    const Instruction& is = kernel.code[path.pc];
    const i32* operands = kernel.operands + is.first;
    if (is.op >= SHFL && warp.paths.size() > 1) {  // let the other lanes catch up
      if (tries++ > 64) throw Fault("a warp-wide instruction under divergence");
      std::rotate(warp.paths.begin(), warp.paths.end() - 1, warp.paths.end());
      continue;
    }
    u32 lanes = path.lanes;
    float ready = 0;
    if (is.guard >= 0) lanes &= warp.registers[32 * is.guard] ^ is.guard_flip, ready = warp.ready[is.guard];
    const int awaited = is.op == WGMMA ? is.sources - is.results : is.sources;
    for (int i = is.results; i < is.results + awaited; i++) if (operands[i] >= 0) ready = std::max(ready, warp.ready[operands[i]]);
    double start = std::max<double>(warp.clock, warp.starts[(warp.issued - window) % 256]);
    if (is.flags & F_in_order) start = std::max<double>({start, ready, is.op >= BRA || is.op == CP_WAIT ? warp.latest : 0});
    if (start > now + STRETCH) return launch.wake(warp, start), true;
    if (is.flags & F_release && lanes && begins_fence(launch, warp, start)) return true;
    if (is.issue) {
      double span = is.issue * launch.tick;
      warp.clock = start = sm.issue[warp.quarter].take(start, span);
      launch.counts.issue_busy += span / 4;
      launch.counts.instructions += is.issue;
      if (is.cost) start = sm.pipes[warp.quarter][is.pipe].take(start, is.cost * launch.tick) - is.cost * launch.tick;
      start = std::max<double>(start, ready);
      warp.latest = std::max(warp.latest, start);
      warp.starts[warp.issued++ % 256] = start;
    } else {
      start = is.flags & F_in_order ? start : ready;
    }
    Step step{launch, warp, is, operands, lanes, start, start + is.latency * launch.tick};
    if (lanes) kernel.executed[path.pc] = 1;
    Outcome outcome = lanes ? execute(step) : NEXT;
    if (outcome == SLEEPS) return true;
    for (int i = 0; lanes && i < is.results; i++) warp.ready[operands[i]] = step.end;
    if (outcome == NEXT) warp.paths.back().pc++;
    if (warp.paths.size() > 1 && warp.paths.end()[-2].pc == warp.paths.back().pc) regroup(warp);
  }
  return false;
}

std::unique_ptr<Program> start(Launch& launch, Sm& sm, i64 id, double at) {
  const Kernel& kernel = launch.kernel;
  const i32 warps = kernel.threads / 32;
  auto program = std::make_unique<Program>(Program{&sm, id, warps});
  program->shared.assign(SHARED_BASE + kernel.shared, 0xFF);
  program->warps = std::vector<Warp>(warps);
  for (i32 index = 0; index < warps; index++) {
    Warp& warp = program->warps[index];
    warp.program = program.get(), warp.index = index, warp.quarter = (index + id / i64(launch.card.sms) * warps) % 4;
    warp.registers.reset(new u32[32 * kernel.slots]);
    std::fill_n(warp.registers.get(), 32 * kernel.slots, ALL);
    warp.ready.assign(kernel.slots, 0);
    warp.paths = {{0, ALL}};
    auto set = [&](int slot, u32 value) { std::fill_n(&warp.registers[32 * slot], 32, value); };
    LANES warp.registers[32 * TID + l] = 32 * index + l, warp.registers[32 * LANE + l] = l;
    set(WARP, index), set(NTID, kernel.threads), set(SMID, &sm - launch.sms.data());
    for (i64 axis = 0, rest = id; axis < 3; rest /= kernel.grid[axis++])
      set(CTAID + axis, rest % kernel.grid[axis]), set(NCTAID + axis, kernel.grid[axis]);
    launch.wake(warp, at);
  }
  return program;
}

}  // namespace

#define NAME(n) #n " "
extern "C" const char* names() {
  return OPS(NAME) "|" MODES(NAME) "|" TYPES(NAME) "|" FLAGS(NAME) "|" PIPES(NAME) "|" CARD(NAME) "|" COUNTS(NAME);
}

// Returns null, or what went wrong; `where` is then the instruction and the program.
extern "C" const char* simulate(const Kernel* kernel, const Card* card, Counts* counts, i64* where) {
  static thread_local std::string problem;
  Launch launch{*kernel, *card, *counts};
  const i64 total = kernel->grid[0] * kernel->grid[1] * kernel->grid[2];
  std::unordered_map<i64, std::unique_ptr<Program>> programs;
  i64 next = 0;
  for (; next < std::min<i64>(total, card->sms * card->resident); next++)
    programs[next] = start(launch, launch.sms[next % i64(card->sms)], next, card->start_ns);
  double checked = 0, busy = 0;
  Warp* warp = nullptr;
  try {
    while (!launch.events.empty()) {
      const double now = launch.events.top().first;
      warp = launch.events.top().second;
      launch.events.pop();
      if (now > launch.progress + STUCK + 100 * card->jitter_ns) throw Fault("the launch hangs");
      if (now > checked + 10000) {  // the power limit lowers the clock while the tensor cores are busy
        double share = (counts->tensor_busy - busy) / (now - checked) / card->sms;
        launch.tick = 1 / (card->ghz - (card->ghz - card->hot_ghz) * std::clamp((share - .25) / .7, 0., 1.));
        checked = now, busy = counts->tensor_busy;
      }
      if (run(launch, *warp, now)) continue;
      counts->ns = std::max({counts->ns, warp->clock, warp->stores - card->l2_ns / 2});
      Program& program = *warp->program;
      if (--program.running) continue;
      if (next < total) programs[next] = start(launch, *program.sm, next, now + 500), next++;
      launch.progress = now;
      programs.erase(i64(program.id));
    }
    for (auto& [id, program] : programs) for (Warp& stuck : program->warps)
      if (!stuck.paths.empty()) warp = &stuck, throw Fault("deadlock at a barrier");
  } catch (const Fault& fault) {
    where[0] = warp->paths.empty() ? 0 : warp->paths.back().pc, where[1] = warp->program->id;
    return (problem = fault.what()).c_str();
  }
  return nullptr;
}

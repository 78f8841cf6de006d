#include "engine/originals.h"

#include "cpu/costs.h"
#include "engine/host.h"
#include "platform/system.h"

namespace fasteinsum {
namespace {

using platform::Vendor;

// The cycles of a loop, for each of these things. A complex product counts as four, and a complex output or
// vector as two.
struct Rates {
  double call = 0;  // beyond the least that its library takes for any call
  double matrix = 0, row = 0, output = 0;
  double product = 0;
  double vector = 0;  // of products, along the side that wastes fewer lanes
  double left_byte = 0, right_byte = 0;
  bool is_threaded = false;
  bool leaves_avx512_unused = false;
};

// Each row is a least-squares fit to some hundreds of the random calls of bench/never_slower.py, on Zen 5
// with torch 2.16 and NumPy 2.4. Four in five of them lie between 0.7 and 2 times the model. oneDNN's cost
// for each matrix is set by hand, from nine stacks of tiny ones.
// clang-format off
// MKL on Intel's kernels, by bench/as_on_intel. The same rows serve for any other good BLAS under torch.
constexpr Rates kGemm =           {.call = 1000, .row = 3.3, .output = 0.15, .vector = 0.56, .left_byte = 0.12, .right_byte = 0.04, .is_threaded = true};
constexpr Rates kStackedGemm =    {.call = 4600, .matrix = 150, .row = 2.2, .output = 0.18, .vector = 0.57, .left_byte = 0.13, .right_byte = 0.024, .is_threaded = true};
constexpr Rates kGemv =           {.call = 500, .row = 1, .output = 0.28, .vector = 0.24, .left_byte = 0.04, .right_byte = 0.03, .is_threaded = true};
// A few rows times a transposed matrix, as in a linear layer. These are rounded down from 80 such layers.
constexpr Rates kOneRowLayer =    {.call = 500, .output = 0.28, .vector = 0.24, .right_byte = 0.1, .is_threaded = true};
constexpr Rates kFewRowsLayer =   {.call = 1000, .output = 0.15, .vector = 0.56, .right_byte = 0.2, .is_threaded = true};
// The same with the matrix in rows, as in GPT-2, once it is too large for the threads' L2.
constexpr Rates kFewRowsInRows =  {.call = 1000, .output = 0.15, .vector = 0.56, .right_byte = 0.1, .is_threaded = true};
// On AMD's processors MKL packs even small matrices, and multiplies by a vector on one thread.
constexpr Rates kAmdGemm =        {.call = 2000, .row = 6, .output = 0.39, .vector = 0.63, .left_byte = 0.28, .right_byte = 0.24, .is_threaded = true, .leaves_avx512_unused = true};
constexpr Rates kAmdStackedGemm = {.call = 4600, .matrix = 100, .row = 5.6, .output = 0.45, .vector = 0.62, .left_byte = 0.3, .right_byte = 0.066, .is_threaded = true, .leaves_avx512_unused = true};
constexpr Rates kAmdStackedGemv = {.call = 5000, .matrix = 17, .row = 5, .output = 0.23, .product = 0.09, .vector = 1, .left_byte = 0.19, .is_threaded = true, .leaves_avx512_unused = true};
constexpr Rates kAmdGemv =        {.call = 200, .row = 0.3, .output = 0.11, .product = 0.015, .vector = 0.21, .left_byte = 0.04, .right_byte = 0.04, .leaves_avx512_unused = true};
constexpr Rates kAmdComplexGemv = {.product = 0.49, .left_byte = 0.06, .right_byte = 0.037};
// oneDNN, for 16-bit floats
constexpr Rates kOneDnnGemm =     {.call = 46000, .matrix = 300, .row = 4.2, .output = 0.26, .vector = 0.21, .left_byte = 0.28, .right_byte = 0.26, .is_threaded = true};
constexpr Rates kOneDnnGemv =     {.call = 36000, .row = 3.4, .output = 5, .vector = 0.5, .left_byte = 0.067, .right_byte = 0.043, .is_threaded = true};
// torch's own loops
constexpr Rates kHalfLoop =       {.call = 500, .output = 7.6, .product = 0.8, .vector = 6.2};
constexpr Rates kHalfDots =       {.call = 800, .output = 35, .product = 0.33, .is_threaded = true};
constexpr Rates kIntegerLoop =    {.call = 500, .output = 0.17, .product = 0.2, .left_byte = 0.36, .right_byte = 0.3};
constexpr Rates kBmmLoop =        {.call = 900, .matrix = 10, .row = 4, .output = 8.5, .product = 1.24, .vector = 0.69, .is_threaded = true};
constexpr Rates kPlainDot =       {.product = 0.33};
constexpr Rates kMultiplyThenSum ={.call = 6000, .output = 12, .product = 0.3, .left_byte = 0.08, .right_byte = 0.08, .is_threaded = true};
// torch's fused attention. The last row is an estimate, for a processor with a matrix unit.
constexpr Rates kAttention =      {.call = 20000, .matrix = 780, .row = 260, .output = 1.3, .vector = 0.88, .left_byte = 0.06, .right_byte = 0.06, .is_threaded = true};
constexpr Rates kAmdAttention =   {.call = 20000, .matrix = 670, .row = 270, .output = 2.3, .vector = 0.9, .left_byte = 0.17, .right_byte = 0.07, .is_threaded = true, .leaves_avx512_unused = true};
constexpr Rates kPairedAttention ={.call = 20000, .matrix = 700, .row = 310, .output = 1.3, .vector = 0.42, .left_byte = 0.35, .right_byte = 0.15, .is_threaded = true};
constexpr Rates kUnitAttention =  {.call = 20000, .matrix = 700, .row = 310, .output = 1.3, .vector = 0.1, .right_byte = 0.15, .is_threaded = true};
// NumPy with its OpenBLAS, which has kernels that pack nothing for real matrices in rows
constexpr Rates kNumpyGemm =      {.call = 1700, .matrix = 150, .row = 2.7, .output = 0.2, .vector = 0.65, .left_byte = 0.05, .right_byte = 0.04};
constexpr Rates kNumpyRowsGemm =  {.call = 1700, .matrix = 80, .row = 1.7, .output = 0.12, .vector = 0.48, .left_byte = 0.058, .right_byte = 0.039};
constexpr Rates kNumpyGemv =      {.call = 1600, .matrix = 100, .output = 0.8, .vector = 0.31, .left_byte = 0.048, .right_byte = 0.036};
constexpr Rates kNumpyDots =      {.row = 11, .output = 26, .product = 0.05, .vector = 1.1, .left_byte = 0.024};
constexpr Rates kNumpyStridedDots={.call = 300, .row = 14, .output = 21, .product = 1.23};
constexpr Rates kNumpyLoop =      {.call = 1300, .matrix = 7, .row = 3, .output = 2.6, .product = 1.8};
constexpr Rates kNumpyHalfLoop =  {.call = 1300, .output = 3, .product = 6};
constexpr Rates kNumpyBoolLoop =  {.call = 1300, .output = 3};  // which ends at the first true term
// clang-format on

constexpr double kTorchsCall = 4000, kNumpysCall = 1800;
constexpr double kLeastForOneDnn = 4096;  // products, above which torch calls it

// Where a BLAS leads. Measured on Skylake.
constexpr double kLeadingMatrix = 1500, kLeadingByte = 0.1;
constexpr double kEdge = 24;  // a product costs as much as if its shortest side were longer by this
constexpr int64_t kLeastSide = 16, kLeastSideForASmallLead = 128;  // the rates say nothing of thinner ones
// From published figures, which docs/devices.md cites: on an M1, Accelerate does 1,340 GFLOP/s in float32 on
// any number of threads, since the cores of a cluster share one matrix unit. One core's NEON does about 100.
constexpr double kAppleProduct = 0.01;
constexpr int kCoresOfAppleUnit = 4;
constexpr int64_t kLeastAppleSide = 32;
constexpr double kUnknownShare =
    0.25;  // of another BLAS's time, so that Accelerate keeps what we do not know

// The race. The two margins keep a wrong estimate, and a shape that comes only once, from making a call
// slower.
constexpr double kLeastGainOnOriginal = 1.2, kPlanning = 17000;
constexpr double kColdPlanning = 30000;  // more, once a call has pushed the planner out of L2
constexpr double kShareAfterPricing = 0.4;
constexpr double kNarrowedOutput = 5;  // the least for a vector of 16-bit results
constexpr double kWakingThreads = 6000, kSlackOfSmallPlans = 40000;
constexpr double kStreamedByte = 0.1;  // more, for a call that does not fit the last cache

// Whose kernels MKL runs. People on AMD preload a library that tells it the processor is Intel's.
Vendor vendor_for_mkl() {
  static const auto says_intel =
      reinterpret_cast<int (*)()>(platform::find_symbol("mkl_serv_intel_cpu_true"));
  static const Vendor vendor = says_intel && says_intel() ? Vendor::Intel : platform::features().vendor;
  return vendor;
}

// Cycles for each product of large matrices, and infinite where our kernels are as fast.
double leading_rate(Blas blas, Element type) {
  const platform::Features& has = platform::features();
  const bool is_wide = host_machine().isa == cpu::Isa::Avx512;
  if (blas == Blas::Accelerate && type >= Element::F32) {
    // An instruction of the unit does a quarter as many products in double precision.
    const double slower =
        (bytes_of(is_complex(type) ? real_of(type) : type) == 8 ? 4 : 1) * (is_complex(type) ? 4 : 1);
    return kAppleProduct * slower * std::min(host_threads(), kCoresOfAppleUnit);
  }
  if (blas != Blas::Mkl) return INFINITY;
  // oneDNN reaches about a quarter of the 512 products that the unit can do in a cycle.
  if (type == Element::BF16 && has.has_matrix_unit && is_wide) return 1.0 / 128;
  // MKL multiplies complex128 10 to 50% faster than we do (Zen 3, Skylake), but leaves AMD's AVX-512 unused.
  // On Intel's, it is a fifth faster in the other types too.
  if (type == Element::C128 && !(is_wide && vendor_for_mkl() == Vendor::Amd)) return is_wide ? 0.21 : 0.42;
  if (type >= Element::F32 && is_wide && vendor_for_mkl() == Vendor::Intel)
    return type == Element::F32 ? 0.026 : type == Element::F64 ? 0.055 : 0.1;
  return INFINITY;
}

// oneDNN takes bfloat16 only with AVX-512, and float16 only with its instructions for that type. What it does
// on Arm has not been measured, so we expect the best.
bool has_one_dnn(Element type) {
  const platform::Features& has = platform::features();
  const bool is_wide = host_machine().isa == cpu::Isa::Avx512;
  return !has.has_avx2 || (is_wide && (type == Element::BF16 || has.has_float16));
}

const Rates& rates_of_torchs_halves(const Stack& of) {
  if (compiles_each_shape(of)) return of.is_thin() && of.batch == 1 ? kOneDnnGemv : kOneDnnGemm;
  if (of.k == 1 && of.is_thin()) return kPlainDot;
  return of.left_runs_along_sum && of.right_runs_along_sum ? kHalfDots : kHalfLoop;
}

bool goes_to_gemv(Route route, const Stack& of) {
  return route == Route::Gemv || (of.is_thin() && !is_complex(of.type));
}

const Rates& rates_of_held_back_mkl(Route route, const Stack& of) {
  if (of.batch > 1) return goes_to_gemv(route, of) ? kAmdStackedGemv : kAmdStackedGemm;
  if (!of.is_thin()) return kAmdGemm;
  return !is_complex(of.type) ? kAmdGemv : route == Route::Gemv ? kAmdComplexGemv : kGemv;
}

const Rates& rates_of_blas(Route route, Blas blas, const Stack& of) {
  if (is_held_back(blas)) return rates_of_held_back_mkl(route, of);
  if (of.batch > 1) return kStackedGemm;
  constexpr int64_t kLeastFewRows = 4, kMostFewRows = 48, kMostRowsInRows = 16, kLeastLayerSide = 128,
                    kLeastTermsInRows = 512;
  const bool is_layer = blas == Blas::Mkl && route == Route::Gemm && of.type == Element::F32 &&
                        of.left_runs_along_sum && std::min(of.k, of.n) >= kLeastLayerSide;
  if (is_layer && of.right_runs_along_sum) {
    if (of.m == 1) return kOneRowLayer;
    if (of.m >= kLeastFewRows && of.m <= kMostFewRows) return kFewRowsLayer;
  } else if (is_layer && of.m > 1 && of.m <= kMostRowsInRows && of.k >= kLeastTermsInRows) {
    const double bytes = double(of.k) * of.n * bytes_of(of.type);
    if (bytes > 1.5 * host_threads() * host_machine().caches.l2) return kFewRowsInRows;
  }
  return goes_to_gemv(route, of) ? kGemv : kGemm;
}

Rates rates_of_numpys_blas(const Stack& of) {
  const bool is_in_rows = of.left_runs_along_sum && !of.right_runs_along_sum && !is_complex(of.type);
  Rates rates = of.is_thin() ? kNumpyGemv : is_in_rows ? kNumpyRowsGemm : kNumpyGemm;
  rates.is_threaded = of.products() >= of.batch * kLeastThreadedProducts;
  return rates;
}

const Rates& rates_of_attention(Blas blas, const Stack& of) {
  const bool has_unit =
      blas == Blas::Accelerate || (is_half(of.type) && platform::features().has_matrix_unit);
  if (has_unit && of.m >= kLeastSide) return kUnitAttention;
  const bool is_emulated = is_half(of.type) && !has_one_dnn(of.type);
  if (is_emulated || is_held_back(blas)) return kAmdAttention;
  return of.type == Element::BF16 && host_machine().pairs_bfloat16 ? kPairedAttention : kAttention;
}

Rates rates_of(Route route, Blas blas, const Stack& of) {
  switch (route) {
    case Route::BmmLoop: return kBmmLoop;
    case Route::MultiplyThenSum: return kMultiplyThenSum;
    case Route::Attention: return rates_of_attention(blas, of);
    case Route::NumpyGemm: return rates_of_numpys_blas(of);
    case Route::NumpyDots:
      return of.left_runs_along_sum && of.right_runs_along_sum ? kNumpyDots : kNumpyStridedDots;
    case Route::NumpyLoop:
      return of.type == Element::Bool  ? kNumpyBoolLoop
             : of.type == Element::F16 ? kNumpyHalfLoop
                                       : kNumpyLoop;
    case Route::Dot: return is_half(of.type) || is_integer(of.type) ? kPlainDot : kGemv;
    default: break;
  }
  if (is_integer(of.type)) return kIntegerLoop;
  if (is_half(of.type)) return rates_of_torchs_halves(of);
  Rates rates = rates_of_blas(route, blas, of);
  if (route == Route::PackedGemm) rates.right_byte = std::min(rates.right_byte, kGemm.right_byte);
  return rates;
}

double cycles_at(const Rates& rates, const Stack& stack) {
  const auto [type, batch, m, k, n, left_runs, right_runs] = stack;
  const int64_t vector_bytes = host_machine().geometry().vector_bytes;
  const int64_t lanes = std::min<int64_t>(vector_bytes, rates.leaves_avx512_unused ? 32 : 64) /
                        std::max<int64_t>(bytes_of(type), sizeof(float));
  const double parts = is_complex(type) ? 2 : 1, outputs = double(m) * n;
  const double vectors = std::min(double(m) * ceil_div(n, lanes), double(n) * ceil_div(m, lanes));
  const double for_each_term = parts * (parts * outputs * rates.product + vectors * rates.vector) +
                               bytes_of(type) * (m * rates.left_byte + n * rates.right_byte);
  return batch * (rates.matrix + m * rates.row + parts * outputs * rates.output + k * for_each_term);
}

double cycles_where_leading(Blas blas, const Stack& stack) {
  const double m = stack.m, k = stack.k, n = stack.n, bytes = ((m + n) * k + m * n) * bytes_of(stack.type);
  return stack.products() * leading_rate(blas, stack.type) * (1 + kEdge / std::min({m, k, n})) +
         stack.batch * (kLeadingMatrix + bytes * kLeadingByte);
}

}  // namespace

bool compiles_each_shape(const Stack& stack) {
  return is_half(stack.type) && has_one_dnn(stack.type) && stack.products() > kLeastForOneDnn;
}

bool is_held_back(Blas blas) { return blas == Blas::Mkl && vendor_for_mkl() == Vendor::Amd; }

bool blas_leads(Blas blas, const Stack& stack) {
  const bool is_far_ahead = stack.type == Element::BF16 || stack.type == Element::C128;
  const int64_t least = blas == Blas::Accelerate ? kLeastAppleSide
                        : is_far_ahead           ? kLeastSide
                                                 : kLeastSideForASmallLead;
  return leading_rate(blas, stack.type) < INFINITY && std::min({stack.m, stack.k, stack.n}) >= least;
}

Effort effort_of(Route route, Blas blas, const Stack& stack) {
  const Rates rates = rates_of(route, blas, stack);
  const double call = rates.call + (route >= Route::NumpyGemm ? kNumpysCall : kTorchsCall);
  const bool reaches_blas =
      (route <= Route::PackedGemm || route == Route::NumpyGemm) && !is_integer(stack.type);
  if (reaches_blas && blas_leads(blas, stack)) return {call, cycles_where_leading(blas, stack)};
  const double cycles =
      cycles_at(rates, stack) * (reaches_blas && blas == Blas::Accelerate ? kUnknownShare : 1);
  return rates.is_threaded ? Effort{call, cycles} : Effort{call + cycles, 0};
}

double price_blas(Blas blas, const Stack& stack) {
  if (blas_leads(blas, stack)) return cycles_where_leading(blas, stack);
  return cycles_at(rates_of(blas == Blas::OpenBlas ? Route::NumpyGemm : Route::Gemm, blas, stack), stack);
}

double most_cycles_to_win(const Race& race, const cpu::Machine& machine) {
  const double streaming = race.bytes > machine.caches.l3 / 2 ? race.bytes * kStreamedByte : 0;
  const double shared = race.original.shared > 0 ? race.original.shared + streaming : 0;
  const int workers = machine.workers_for(shared);
  const double theirs = race.original.serial + (shared > 0 ? 0 : streaming) + shared / workers +
                        (workers > 1 ? kWakingThreads : 0);
  const auto most_after = [&](double planning, double gain) {
    const double may_wait = (theirs - planning) / gain - race.our_call;
    // Our threads would share the most work that they can finish in that time.
    const double together = (may_wait - kWakingThreads) * machine.threads;
    return std::max(may_wait, (may_wait - kWakingThreads) * machine.workers_for(together, race.bytes)) -
           streaming;
  };
  const Element type = race.stack.type;
  const double lanes = machine.geometry().lanes(type), outputs = race.stack.products() / race.stack.k;
  const double least = race.stack.products() * (is_complex(type) ? 2 : 1) / lanes * cpu::cost::kMultiplyAdd *
                           (type == Element::BF16 || is_integer(type) ? 0.25 : 1) +
                       race.bytes * cpu::cost::kCachedByte +
                       (is_half(type) ? outputs / lanes * kNarrowedOutput : 0);
  const double planning =
      race.will_recur ? 0 : kPlanning + kColdPlanning * std::min(race.bytes / (2 * machine.caches.l2), 1.0);
  // A short call cannot afford a plan that is then refused, and few small plans come near the least.
  if (most_after(planning, kLeastGainOnOriginal) <= least + std::min(least, kSlackOfSmallPlans)) return 0;
  // The kernels are then priced whatever comes of it, so only the rest of planning counts against ours.
  return race.original_compiles ? most_after(0, 1)
                                : most_after(planning * kShareAfterPricing, kLeastGainOnOriginal);
}

}  // namespace fasteinsum

#include "platform/processor.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>

namespace fasteinsum::platform {
namespace {

Caches reported_caches() {
#if defined(__APPLE__)
  const auto read = [](const char* name) {
    int64_t value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
  };
  return {read("hw.l1dcachesize"), read("hw.l2cachesize"), read("hw.l3cachesize")};
#elif defined(_SC_LEVEL1_DCACHE_SIZE)
  return {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE), sysconf(_SC_LEVEL3_CACHE_SIZE)};
#else
  return {};
#endif
}

// Linux on Arm reports nothing, and a shared cache reports far more than one core can count on.
Caches usable_caches() {
  const auto within = [](int64_t bytes, int64_t usual, int64_t most) {
    return bytes > 0 ? std::min(bytes, most) : usual;
  };
  const Caches found = reported_caches();
  return {within(found.l1, 32 << 10, 128 << 10), within(found.l2, 512 << 10, 2 << 20),
          within(found.l3, 8 << 20, 32 << 20)};
}

#ifdef __x86_64__
struct Registers {
  unsigned a = 0, b = 0, c = 0, d = 0;

  explicit Registers(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d);
  }
};

bool has_all(unsigned word, unsigned bits) { return (word & bits) == bits; }

Features instructions() {
  constexpr unsigned kSavesYmm = 0x6, kSavesZmm = 0xe6;  // which the system has to do for each thread
  constexpr unsigned kFloat16 = 1 << 23, kTilesWithBfloat16AndInt8 = 1 << 22 | 1 << 24 | 1 << 25,
                     kBfloat16 = 1 << 5;
  const Registers maker(0), basic(1), extended(7), newer(7, 1);
  unsigned saved = 0, unused;
  if (basic.c & bit_OSXSAVE) asm("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  Features found;
  found.vendor = maker.b == signature_AMD_ebx     ? Vendor::Amd
                 : maker.b == signature_INTEL_ebx ? Vendor::Intel
                                                  : Vendor::Other;
  found.has_avx2 =
      has_all(saved, kSavesYmm) && has_all(basic.c, bit_FMA | bit_F16C) && has_all(extended.b, bit_AVX2);
  found.has_avx512 = found.has_avx2 && has_all(saved, kSavesZmm) &&
                     has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  if (!found.has_avx512) return found;
  found.has_bfloat16 = has_all(newer.a, kBfloat16);
  found.has_float16 = has_all(extended.d, kFloat16);
  found.has_vnni = has_all(extended.c, bit_AVX512VNNI);
  found.has_matrix_unit = has_all(extended.d, kTilesWithBfloat16AndInt8);
  return found;
}
#elif defined(__APPLE__)
Features instructions() { return {Vendor::Apple}; }
#else
Features instructions() { return {}; }
#endif

}  // namespace

const Features& features() {
  static const Features kFeatures = [] {
    Features found = instructions();
    found.caches = usable_caches();
    return found;
  }();
  return kFeatures;
}

bool request_matrix_unit() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return features().has_matrix_unit && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace fasteinsum::platform

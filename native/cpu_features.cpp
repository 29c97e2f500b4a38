// Which builds this CPU can run. Python asks the portable build.
#include "api.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(_WIN32)
#include <windows.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace visum {

const char* visum_instruction_sets() {
#if defined(__x86_64__)
    // These also check that the system saves the wide registers. Every CPU with AVX2 and FMA has F16C.
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
    const bool avx_vnni = features & 1 << 4;
    if (avx512 && __builtin_cpu_supports("avx512vnni"))
        return avx_vnni ? "portable avx2 avxvnni avx512bw avx512" : "portable avx2 avx512bw avx512";
    if (avx_vnni) return "portable avx2 avxvnni";
    return avx512 ? "portable avx2 avx512bw" : "portable avx2";
#elif defined(__aarch64__) && defined(__linux__)
    constexpr unsigned long I8MM = 1 << 13;  // HWCAP2_I8MM, which older headers lack
    if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return "portable";
    return getauxval(AT_HWCAP2) & I8MM ? "portable neon i8mm" : "portable neon";
#elif defined(__aarch64__) && defined(_WIN32)
    return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) ? "portable neon" : "portable";
#elif defined(__aarch64__) && defined(__APPLE__)
    int i8mm = 0;  // every ARM Mac has the dot-product extension
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
    return i8mm ? "portable neon i8mm" : "portable neon";
#else
    return "portable";
#endif
}

}  // namespace visum

cmake_minimum_required(VERSION 3.20)
project(visum_kernels LANGUAGES CXX)

set(VISUM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "visum's kernels use GCC's vector extensions. Build them with g++ or clang++.")
endif()
find_package(Threads REQUIRED)
if(CMAKE_CXX_SIMULATE_ID STREQUAL "MSVC")
  # Clang on Windows: __builtin_cpu_supports needs compiler-rt, and Python brings no msvcp140.dll.
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -rtlib=compiler-rt -print-libgcc-file-name
                  OUTPUT_VARIABLE BUILTINS OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  file(TO_CMAKE_PATH "${BUILTINS}" BUILTINS)
  link_libraries("${BUILTINS}")
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
endif()

set(SOURCES attention.cpp ceilings.cpp cpu_features.cpp executor.cpp experts.cpp flash_attention.cpp gemm.cpp methods.cpp
            pack.cpp pool.cpp quantise.cpp recurrent.cpp resize.cpp rows.cpp)

# Each instruction set gets a library of its own, so that the linker cannot share an inline function between two.
function(add_kernels name)
  add_library(visum_${name} MODULE ${SOURCES})
  set_target_properties(visum_${name} PROPERTIES PREFIX "" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(visum_${name} PRIVATE cxx_std_20)
  # Products are fused only where the source says so: a row's result must not depend on which tile computed it.
  target_compile_options(visum_${name} PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi ${ARGN})
  # GCC's partial redundancy elimination gives each of a tile's sums two registers, and copies between them.
  # On ARM, its early scheduling hoists a tile's loads until the sums spill.
  target_compile_options(visum_${name} PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-fno-tree-pre;-fno-schedule-insns>")
  target_link_libraries(visum_${name} PRIVATE Threads::Threads)
  if(VISUM_SANITIZE)
    target_compile_options(visum_${name} PRIVATE -fsanitize=${VISUM_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
    target_compile_definitions(visum_${name} PRIVATE VISUM_NO_UNROLL)
    target_link_options(visum_${name} PRIVATE -fsanitize=${VISUM_SANITIZE})
  endif()
  install(TARGETS visum_${name} DESTINATION visum/backends/cpu)
endfunction()

set(TARGET_CPU "${CMAKE_SYSTEM_PROCESSOR}")
if(CMAKE_OSX_ARCHITECTURES)
  set(TARGET_CPU "${CMAKE_OSX_ARCHITECTURES}")
endif()

add_kernels(portable)
if(TARGET_CPU MATCHES "^(x86_64|AMD64|amd64)$")
  set(AVX2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 -DVISUM_AVX2 ${AVX2})
  add_kernels(avxvnni -DVISUM_AVX2 -DVISUM_VNNI ${AVX2} -mavxvnni)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx512bw -DVISUM_AVX512 ${AVX512})
  add_kernels(avx512 -DVISUM_AVX512 -DVISUM_VNNI ${AVX512} -mavx512vnni)
elseif(TARGET_CPU MATCHES "^(aarch64|arm64|ARM64)$")
  add_kernels(neon -DVISUM_NEON -march=armv8.2-a+dotprod)
  add_kernels(i8mm -DVISUM_NEON -DVISUM_I8MM -march=armv8.2-a+dotprod+i8mm)
endif()

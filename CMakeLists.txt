cmake_minimum_required(VERSION 3.18)
project(longtail LANGUAGES CXX)

option(LONGTAIL_WERROR "Treat compiler warnings as errors" OFF)
option(LONGTAIL_TEST_VARIANT "Also build the 16-lane kernels for the baseline instruction set" OFF)
set(LONGTAIL_SANITIZE "" CACHE STRING "A value for -fsanitize=")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

add_library(options INTERFACE)
target_include_directories(options INTERFACE csrc)
# Without fused multiply-adds, every instruction set rounds alike and gives the same bits.
target_compile_options(options INTERFACE -ffp-contract=off -fno-math-errno
                       -Wall -Wextra -Wshadow -Wno-psabi $<$<BOOL:${LONGTAIL_WERROR}>:-Werror>)
if(LONGTAIL_SANITIZE)
  target_compile_options(options INTERFACE -fsanitize=${LONGTAIL_SANITIZE}
                         -fno-sanitize-recover=all -fno-omit-frame-pointer -g1 -O1)
  target_compile_definitions(options INTERFACE LONGTAIL_SANITIZE)
  target_link_options(options INTERFACE -fsanitize=${LONGTAIL_SANITIZE})
endif()

file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "/variant.cpp$")
nanobind_add_module(_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_core PRIVATE options)
# ThreadSanitizer cannot see OpenMP's barriers, so that build runs the same tasks on std::thread.
if(OpenMP_CXX_FOUND AND NOT LONGTAIL_SANITIZE STREQUAL "thread")
  target_link_libraries(_core PRIVATE OpenMP::OpenMP_CXX)
endif()

# The dense network's kernels promise no equal bits across instruction sets.
set_property(SOURCE csrc/dense/variant.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=fast)

# Compiles all kernels once more, for one instruction set.
function(add_variant name lanes)
  add_library(kernels_${name} OBJECT csrc/kernels/variant.cpp csrc/dense/variant.cpp)
  target_link_libraries(kernels_${name} PRIVATE options)
  target_compile_definitions(kernels_${name} PRIVATE LONGTAIL_TABLE=kernels_${name} LONGTAIL_LANES=${lanes})
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  target_link_libraries(_core PRIVATE kernels_${name})
  string(TOUPPER ${name} upper)
  set_property(SOURCE csrc/kernels/dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS LONGTAIL_HAS_${upper})
endfunction()

add_variant(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_variant(avx2 8 -mavx2 -mfma -mf16c)
  add_variant(avx512 16 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
endif()
if(LONGTAIL_TEST_VARIANT)
  add_variant(lanes16 16)
endif()

install(TARGETS _core LIBRARY DESTINATION longtail)
